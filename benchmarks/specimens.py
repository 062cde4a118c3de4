"""Work in a store of many specimens: python benchmarks/specimens.py DATA [SPECIMENS]"""

import sys
import tempfile
import time
from pathlib import Path

from common import gather, load_cell_table, print_row, run_bloodfilm

from bloodfilm.services.conclusion.specimen import conclude
from bloodfilm.services.delivery.publishing import get_page_name, list_summaries, publish
from bloodfilm.services.review.editing import correct_cells
from bloodfilm.store.store import Store

CELLS_EACH = 3  # of the specimens that fill the store
CELLS_OF_FILM = 100


def time_edit(out: Path) -> None:
    with Store(out) as store:
        film = conclude(store, store.specimens.find_by_name("film").id)
        for cell_type in ("basophil", "blast"):  # the first loads the templates, as a running app has
            start = time.time()
            correct_cells(store, film.specimen.id, {film.cells["cell_id"][0]: {"cell_type": cell_type}})
            publish(store)
        reached = (out / get_page_name(film.specimen.id)).stat().st_mtime - start
        print_row("An edit reaches its report; all tables", f"{reached:.2f} s", f"{time.time() - start:.2f} s")
        start = time.time()
        print_row(f"The worklist of {len(list_summaries(store))} specimens", f"{time.time() - start:.2f} s")


def main(data_directory: Path, work_directory: Path, specimens: int) -> None:
    paths = list(load_cell_table(data_directory).query("dataset == 'pbc'").path.sample(frac=1, random_state=0))
    film = gather([paths.pop() for _ in range(CELLS_OF_FILM)], work_directory / "film")
    for number in range(specimens):
        gather([paths.pop() for _ in range(CELLS_EACH)], work_directory / "archive" / str(number))
    filled = run_bloodfilm("analyze", work_directory / "archive", "-o", work_directory / "full", "--single-cell")
    print_row(f"{specimens} specimens of {CELLS_EACH} crops", f"{filled.seconds:.1f} s")
    for name in ("empty", "full"):
        added = run_bloodfilm("analyze", film, "-o", work_directory / name, "--single-cell")
        print_row(f"A film of {CELLS_OF_FILM} crops into the {name} store", f"{added.seconds:.2f} s")
    time_edit(work_directory / "full")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory), int(sys.argv[2]) if sys.argv[2:] else 2_000)
