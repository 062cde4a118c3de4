"""Training the stain network: infected and clean red cells, platelets, white cells and dirt, under many stains."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from bloodfilm.detection import maps
from bloodfilm.domain.arrays import FloatArray, IntArray, RecordArray, UInt8Array
from bloodfilm.domain.objects import ContentClass
from bloodfilm.red_cells import crops
from bloodfilm.training.red_cells import bank, colours, painting, reshape
from bloodfilm.training.red_cells.bank import CROP
from bloodfilm.training.red_cells.examples import ExampleSampler, RedCellExample, RedCellTask, sample_row
from bloodfilm.training.red_cells.networks import StainNet

SCHISTOCYTE = 9  # Chula's class
MAX_GIANT_UM = 11
RING, TROPHOZOITE, SCHIZONT, GAMETOCYTE = range(len(bank.STAGE_LETTERS))
# Colour does not separate these labs' platelets from dirt.
_AMBIGUOUS_PLATELET_LABS = (bank.SourceLab.JHU, bank.SourceLab.RAABIN, bank.SourceLab.UGANDA)
_CUTOUT_WEIGHTS = {ContentClass.WHITE_CELL: 3, ContentClass.PLATELET: 1.5, ContentClass.CLUMP: 2}


def _split_platelet_detections(cells: RecordArray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of what the finder calls platelets: those with a platelet's purple, and those that are grey or faint."""
    rows = np.flatnonzero((cells["kind"] == maps.PLATELET) & ~np.isin(cells["lab"], _AMBIGUOUS_PLATELET_LABS))
    candidates = cells[rows]
    red, green, blue = (
        crops.compute_densities(candidates["pixels"][:, 37:43, 37:43], candidates["glass"]).mean(axis=(1, 2)).T
    )
    purple = 1 - blue / np.maximum(np.maximum(red, green), 0.01)
    strength = np.maximum(red, green) / candidates["film"][:, 1]
    likely = (purple > 0.3) & (strength > 0.5) & (candidates["score"] > 0.42) & ~(candidates["diameter_um"] > 4.5)
    return rows[likely | (candidates["label"] == 1)], rows[
        ((purple < 0.12) | (strength < 0.25)) & (candidates["label"] != 1)
    ]


def extract_nih_detail(cell: np.void) -> tuple[FloatArray, FloatArray]:
    """An NIH cell's densities beyond its own median colour, and its mask, both bank.SIZE wide."""
    mask = cv2.copyMakeBorder(cell["mask"], *[bank.MARGIN] * 4, cv2.BORDER_CONSTANT) * np.float32(1 / 255)
    detail = crops.compute_densities(cell["pixels"][None], cell["pixels"][None, 0, 0])[0]
    return cv2.copyMakeBorder(detail, *[bank.MARGIN] * 4, cv2.BORDER_CONSTANT), mask


class StainTask(RedCellTask):
    def __init__(self, net: StainNet, cells: RecordArray, nih: RecordArray, cutouts: RecordArray) -> None:
        self.cells = cells
        self.nih = nih
        self.cutouts = cutouts
        self.donors = reshape.find_donor_rows(cells)
        platelets, specks = _split_platelet_detections(cells)
        self.lone_platelets = platelets[(cells["solidity"][platelets] > 0.85) & (cells["diameter_um"][platelets] < 4.5)]
        labels = cells["label"]
        is_mp_idb = cells["lab"] == bank.SourceLab.MP_IDB
        is_infected = is_mp_idb & (labels != bank.NEGATIVE)
        is_other_species = is_infected & (labels >= bank.OTHER_SPECIES_BIT)
        is_sickle = (cells["lab"] == bank.SourceLab.UGANDA) & (labels == bank.SICKLE_CELL)
        red = (cells["kind"] == maps.RED) & ~is_infected
        is_fragment = red & (labels == SCHISTOCYTE)
        self.mining_rows = np.flatnonzero(red & ~is_mp_idb)[::2]  # MP-IDB's masks omit some parasites
        self.hosts = np.flatnonzero(red & (cells["score"] > 0.5) & ~is_fragment & ~is_sickle)
        self.white_rows = white = np.flatnonzero((cells["kind"] == maps.WHITE) & (cells["score"] > 0.6) & ~is_mp_idb)
        is_labelled_platelet = (cells["lab"] == bank.SourceLab.PBC) & (cells["kind"] == maps.PLATELET) & (labels == 1)
        large_platelets = np.flatnonzero(is_labelled_platelet & (cells["diameter_um"] > 4) & (cells["solidity"] > 0.9))
        samplers: list[tuple[float, ExampleSampler]] = [
            (7, self._from_nih),
            (11, partial(self._sample_infected, np.flatnonzero(is_infected & ~is_other_species))),
            (10, partial(self._sample_infected, np.flatnonzero(is_other_species))),
            (4, partial(self._sample_hard_negative, np.flatnonzero(red & is_mp_idb))),
            (9, self._sample_with_artefact),
            (6, partial(self._paint_parasite, painting.paint_ring, RING)),
            (4, partial(self._paint_parasite, painting.paint_amoeboid_stage, TROPHOZOITE)),
            (2, partial(self._paint_parasite, painting.paint_mature_stage, TROPHOZOITE)),
            (1, partial(self._paint_parasite, partial(painting.paint_mature_stage, is_schizont=True), SCHIZONT)),
            (7, partial(self._paint_parasite, painting.paint_gametocyte, GAMETOCYTE)),
            (6, self._sample_uninfected),
            (8, self._sample_parasite_mimic),
            (5, self._sample_with_debris),
            (2, partial(self._sample_real, np.flatnonzero(is_fragment), ContentClass.RED_CELL)),
            (1, partial(self._sample_real, np.flatnonzero(is_sickle), ContentClass.RED_CELL)),
            (4, partial(self._sample_real, platelets, ContentClass.PLATELET)),
            (1, partial(self._sample_real, platelets[labels[platelets] == 1], ContentClass.PLATELET)),
            (3, partial(self._sample_real, specks, ContentClass.DIRT)),
            (3, partial(self._sample_giant_platelet, large_platelets)),
            (2, partial(self._sample_real, white, ContentClass.WHITE_CELL)),
            (5, partial(self._sample_white_cell, white)),
            (4, self._sample_dirt),
            (2, self._sample_platelet_group),
            (3, self._sample_clump),
        ]
        for content, weight in _CUTOUT_WEIGHTS.items():
            samplers.append((weight, partial(self._sample_cutout, np.flatnonzero(cutouts["content"] == content))))
        for lab in bank.SourceLab:
            rows = np.flatnonzero(red & (cells["lab"] == lab))
            samplers.append((0.6, partial(self._sample_real, rows, ContentClass.RED_CELL)))
        super().__init__(net, samplers)

    def mine_hard_negatives(self) -> None:
        rows = self.find_false_alarms(self.cells, self.mining_rows, [ContentClass.INFECTED], 0.05)
        non_white = [ContentClass.INFECTED, ContentClass.PLATELET, ContentClass.CLUMP]
        white_rows = self.find_false_alarms(self.cells, self.white_rows, non_white, 0.2)
        self.mined = [(9, partial(self._sample_hard_negative, rows)), (2, partial(self._sample_white_cell, white_rows))]

    def _sample_infected(self, rows: IntArray, rng: Generator) -> RedCellExample:
        """Return a real infected cell, often restained, and sometimes with a fainter parasite."""
        cell = self.cells[sample_row(rows, rng)]
        density = reshape.compute_density(cell)
        if rng.random() < 0.4:
            haemoglobin = np.minimum(density[..., 1:2] / cell["film"][1], 1) * cell["film"]
            density = haemoglobin + (density - haemoglobin) * np.float32(rng.uniform(0.35, 1))
        stages = [stage for stage in range(len(bank.STAGE_LETTERS)) if cell["label"] >> stage & 1]
        example = RedCellExample(density, [ContentClass.INFECTED], 0.005, film=cell["film"], stages=stages)
        return colours.apply_random_stain(example, rng) if rng.random() < 0.6 else example

    def _sample_with_artefact(self, rng: Generator) -> RedCellExample:
        """Return a clean cell or a pile of cells, with specks, a scratch or water artefact."""
        host = self._sample_uninfected(rng) if rng.random() < 0.5 else self._sample_host(rng, self.hosts)[0]
        if (choice := rng.random()) < 0.4:
            return replace(host, density=host.density + painting.paint_specks(3.5, rng))
        if choice < 0.55:
            return replace(host, density=host.density * (1 + painting.paint_scratch(rng)))
        return replace(host, density=host.density * (1 + painting.paint_water_artefact(3.2, rng)[..., None]))

    def _sample_cutout(self, rows: IntArray, rng: Generator) -> RedCellExample:
        """Return one of Erlangen's cells among another lab's red cells. Nucleated cells shrink in thick areas."""
        cell = self.cutouts[sample_row(rows, rng)]
        host = self._sample_background(rng)
        zoom = rng.uniform(0.6 if cell["content"] == ContentClass.WHITE_CELL else 0.85, 1.1)
        density = reshape.apply_random_transform(cell["density"].astype(np.float32), rng, zoom)
        density = np.maximum(host.density, density * np.float32(host.film[1] ** 0.3 * rng.uniform(0.7, 1.5)))
        diameter_um = zoom * cell["diameter_um"] if cell["content"] == ContentClass.PLATELET else np.nan
        return RedCellExample(density, [int(cell["content"])], 0.01, diameter_um, host.film)

    def _sample_white_cell(self, rows: IntArray, rng: Generator) -> RedCellExample:
        """Return a real white cell, shrunk as in a thick area, with its nucleus in another hue."""
        cell = self.cells[sample_row(rows, rng)]
        density = reshape.apply_random_transform(reshape.compute_density(cell), rng, rng.uniform(0.72, 1))
        haemoglobin = np.minimum(density[..., 1:2] / cell["film"][1], 1) * cell["film"]
        gains = np.exp(rng.normal((-0.2, 0, -0.2), (0.4, 0.25, 0.5))).astype(np.float32)
        example = RedCellExample(
            haemoglobin + (density - haemoglobin) * gains, [ContentClass.WHITE_CELL], 0.003, film=cell["film"]
        )
        return colours.apply_random_stain(example, rng) if rng.random() < 0.5 else example

    def _sample_giant_platelet(self, rows: IntArray, rng: Generator) -> RedCellExample:
        """Return one of PBC's large platelets, enlarged, among another lab's red cells."""
        cell = self.cells[sample_row(rows, rng)]
        host = self._sample_background(rng)
        diameter_um = min(cell["diameter_um"] * rng.uniform(1, 1.7), MAX_GIANT_UM)
        cutout = reshape.compute_density(cell) * reshape.make_disc_mask(cell["diameter_um"])[..., None]
        cutout = reshape.apply_random_transform(cutout, rng, diameter_um / cell["diameter_um"])
        density = np.maximum(host.density, cutout * np.float32(host.film[1] ** 0.3 * rng.uniform(0.5, 1.4)))
        return RedCellExample(density, [ContentClass.PLATELET], 0.005, diameter_um, host.film)

    def _sample_hard_negative(self, rows: IntArray, rng: Generator) -> RedCellExample:
        return replace(self._sample_host(rng, rows)[0], label_noise=0.01)

    def _sample_real(self, rows: IntArray, content: ContentClass, rng: Generator) -> RedCellExample:
        cell = self.cells[sample_row(rows, rng)]
        is_sized = content is ContentClass.PLATELET and cell["solidity"] > 0.88
        return RedCellExample(
            reshape.compute_density(cell), [content], 0.003, cell["diameter_um"] if is_sized else np.nan, cell["film"]
        )

    def _sample_host(self, rng: Generator, rows: np.ndarray) -> tuple[RedCellExample, float]:
        """A clean red cell, often restained, and its radius in µm."""
        cell = self.cells[sample_row(rows, rng)]
        host = RedCellExample(reshape.compute_density(cell), [ContentClass.RED_CELL], film=cell["film"])
        radius_um = cell["diameter_um"] / 2 if 5 < cell["diameter_um"] < 9 else 3.4
        return colours.apply_random_stain(host, rng) if rng.random() < 0.6 else host, float(radius_um)

    def _sample_background(self, rng: Generator) -> RedCellExample:
        """A red cell's surroundings, with the cell removed."""
        host, radius_um = self._sample_host(rng, self.donors)
        return replace(host, density=host.density * (1 - reshape.make_disc_mask(2 * radius_um))[..., None])

    def _add_neighbours(self, host: RedCellExample, radius_um: float, rng: Generator) -> RedCellExample:
        """Sometimes in a sheet of cells with no pallor, as in a film's tail."""
        if rng.random() > 0.2:
            return host
        angles = np.arange(6) + rng.normal(0, 0.15, 6)
        positions = np.column_stack([np.cos(angles), np.sin(angles)]) * (radius_um + rng.uniform(3.1, 3.9, (6, 1)))
        positions = positions[rng.random(6) < 0.85]
        sheet = painting.draw_dots(positions, np.full(len(positions), 3.6), 1) * (
            1 - reshape.make_disc_mask(2 * radius_um - 1.2)
        )
        return replace(host, density=np.maximum(host.density, sheet[..., None] * host.film))

    def _sample_enlarged(self, rng: Generator, max_zoom: float) -> tuple[RedCellExample, float]:
        host, radius_um = self._sample_host(rng, self.hosts)
        zoom = rng.uniform(1, max_zoom)
        host = replace(host, density=reshape.apply_random_transform(host.density, rng, zoom))
        if rng.random() < 0.5:  # without its pallor
            inner = reshape.make_disc_mask(2 * radius_um * zoom - 3.5)[..., None]
            host = replace(host, density=host.density + inner * np.maximum(host.film * 0.9 - host.density, 0))
        return self._add_neighbours(host, radius_um * zoom, rng), radius_um * zoom

    def _sample_uninfected(self, rng: Generator) -> RedCellExample:
        """A large cell, or a pile of cells."""
        host, radius_um = self._sample_enlarged(rng, 1.35)
        if rng.random() < 0.3:  # in a quickly stained film, only the rim takes up eosin
            interior = cv2.blur(reshape.make_disc_mask(2 * radius_um - rng.uniform(3.5, 5.5)), (7, 7))
            gains = np.array([rng.uniform(1, 1.3), rng.uniform(0.5, 0.9), rng.uniform(0.8, 1.1)], np.float32)
            host = replace(host, density=host.density * (1 + interior[..., None] * (gains - 1)))
        if rng.random() < 0.45:
            pile = reshape.apply_random_transform(host.density, rng, 1, reshape.sample_shift(rng, rng.uniform(1, 5)))
            return replace(host, density=host.density + pile * np.float32(rng.uniform(0.3, 0.8)))
        return host

    def _sample_with_debris(self, rng: Generator) -> RedCellExample:
        """A clean cell with debris, which mostly sticks to its rim, and often lies on the glass too."""
        host, radius_um = self._sample_host(rng, self.hosts)
        away_um = radius_um + rng.uniform(-0.6, 0.8) if rng.random() < 0.6 else rng.uniform(0, radius_um)
        positions = [
            reshape.sample_shift(rng, away_um)[None] * CROP.um_per_px,
            painting.sample_disc_points(rng.poisson(1.5), 8, rng),
        ]
        return replace(host, density=host.density + painting.paint_debris(np.vstack(positions), rng))

    def _paint_parasite(self, form: painting.Form, stage: int, rng: Generator) -> RedCellExample:
        host, radius_um = self._sample_enlarged(rng, 1.2 if form is painting.paint_ring else 1.45)
        dyes, gone = form(radius_um, rng)
        inside = reshape.make_disc_mask(2 * radius_um - 1.6)[..., None]
        density = host.density * (1 - gone[..., None] * inside) + dyes * inside * colours.sample_dye_strength(
            host.film, rng
        )
        if rng.random() < 0.15:  # so that debris nearby does not clear a cell
            density += painting.paint_debris(painting.sample_disc_points(2, 8, rng), rng)
        return replace(host, density=density, allowed=[ContentClass.INFECTED], stages=[stage])

    def _from_nih(self, rng: Generator) -> RedCellExample:
        """An NIH cell among another lab's cells, or only what is in it, laid into one of them."""
        cell = self.nih[rng.integers(len(self.nih))]
        detail, mask = extract_nih_detail(cell)
        content = ContentClass.INFECTED if cell["infected"] else ContentClass.RED_CELL
        if rng.random() < 0.75:
            host = self._sample_background(rng)
            if rng.random() < 0.45:  # alone, in its own film's stain
                film = bank.NIH_RED_CELL * np.float32(np.exp(rng.normal(0, 0.2)))
                return RedCellExample(mask[..., None] * (detail + film), [content], 0.02, film=film)
            detail = detail * colours.sample_dye_strength(host.film, rng) * np.float32(2.1) + host.film
            density = host.density + mask[..., None] * (detail - host.density)
        else:
            host, radius_um = self._sample_host(rng, self.hosts)
            zoom = radius_um / (float(np.sqrt(mask.sum() / np.pi)) * CROP.um_per_px)
            detail = reshape.apply_random_transform(
                np.maximum(detail, -0.05) * mask[..., None], rng, zoom * rng.uniform(0.85, 1)
            )
            density = host.density + detail * colours.sample_dye_strength(host.film, rng) * np.float32(1.7)
        return replace(host, density=density, allowed=[content], label_noise=0.02)

    def _sample_platelet(
        self, rng: Generator, shift_px: np.ndarray | float, zoom: float = 1
    ) -> tuple[np.ndarray, float]:
        cell = self.cells[sample_row(self.lone_platelets, rng)]
        cut_out = reshape.compute_density(cell) * reshape.make_disc_mask(cell["diameter_um"] - 0.5)[..., None]
        return reshape.apply_random_transform(cut_out, rng, zoom, shift_px), cell["diameter_um"] * zoom

    def _overlay_platelet(self, host: RedCellExample, shift_px: np.ndarray | float, rng: Generator) -> RedCellExample:
        """A platelet on a red cell pushes its haemoglobin aside, and so lies in a pale halo."""
        platelet, diameter_um = self._sample_platelet(rng, shift_px)
        halo = reshape.apply_random_transform(
            reshape.make_disc_mask(diameter_um - rng.uniform(0, 0.8)), rng, 1, shift_px
        )
        cleared = host.density * (1 - np.float32(rng.uniform(0.3, 0.95)) * halo[..., None])
        return replace(host, density=cleared + platelet * np.float32((host.film[1] / 0.35) ** 0.4))

    def _sample_parasite_mimic(self, rng: Generator) -> RedCellExample:
        host, radius_um = self._sample_host(rng, self.hosts)
        choice = rng.random()
        if choice < 0.4:
            return self._overlay_platelet(host, reshape.sample_shift(rng, rng.uniform(0.8, radius_um + 1.5)), rng)
        if choice < 0.5:
            extra = painting.paint_howell_jolly_body(radius_um, rng)
        elif choice < 0.7:
            extra = reshape.apply_random_transform(
                painting.paint_deposit(rng, rng.uniform(4, 8)), rng, 1, reshape.sample_shift(rng, 3)
            )
        elif choice < 0.9:
            extra = painting.paint_dust(rng, radius_um)
        else:  # the neighbour is infected, not this cell
            detail, mask = extract_nih_detail(self.nih[rng.integers(len(self.nih))])
            other = reshape.apply_random_transform(
                (detail + host.film) * mask[..., None], rng, 1, reshape.sample_shift(rng, radius_um + 4)
            )
            extra = np.maximum(other - host.density, 0)
        return replace(host, density=host.density + extra)

    def _sample_dirt(self, rng: Generator) -> RedCellExample:
        host = self._sample_background(rng)
        dirt = (
            painting.paint_dust(rng, 0.3) if rng.random() < 0.45 else painting.paint_deposit(rng, rng.uniform(0.8, 5))
        )
        if rng.random() < 0.25:
            dirt = reshape.apply_random_transform(
                painting.paint_debris(painting.sample_disc_points(1, 0.3, rng), rng), rng, 0.7
            )
        elif rng.random() < 0.45:
            dirt = painting.paint_precipitate(rng)
        return replace(host, density=host.density + dirt * (rng.random() < 0.9), allowed=[ContentClass.DIRT])

    def _sample_platelet_group(self, rng: Generator) -> RedCellExample:
        """One beside a red cell, or a few together."""
        if rng.random() < 0.45:
            host, radius_um = self._sample_host(rng, self.hosts)
            density = reshape.apply_random_transform(
                host.density, rng, 1, reshape.sample_shift(rng, radius_um + rng.uniform(-1, 1.5))
            )
            return self._overlay_platelet(replace(host, density=density, allowed=[ContentClass.PLATELET]), 0, rng)
        host = self._sample_background(rng)
        return replace(
            host,
            density=np.maximum(host.density, self._arrange_platelets(int(rng.integers(1, 4)), 1.4, rng)),
            allowed=[ContentClass.PLATELET],
        )

    def _arrange_platelets(self, count: int, spacing: float, rng: Generator) -> FloatArray:
        """Return the density of `count` real platelets on a spiral. They touch at a `spacing` of 1."""
        turns = np.arange(count) * 2.4 + rng.normal(0, 0.4, count)
        positions = np.sqrt(np.arange(count))[:, None] * np.column_stack([np.cos(turns), np.sin(turns)])
        positions *= spacing * rng.uniform(1, 1.7) / CROP.um_per_px * rng.uniform(1, 1.5) ** np.array([1, -1])
        return np.max([self._sample_platelet(rng, position, rng.uniform(0.6, 1))[0] for position in positions], axis=0)

    def _sample_clump(self, rng: Generator) -> RedCellExample:
        """Return four or more platelets, often fused by their pale cytoplasm."""
        host = self._sample_background(rng)
        clump = self._arrange_platelets(int(rng.integers(4, 14)), 1, rng)
        clump = np.maximum(clump, cv2.blur(clump, (7, 7)) * np.float32(rng.uniform(0, 1.3)))
        density = np.maximum(host.density, clump * np.float32(rng.uniform(0.5, 1.2)))
        return replace(host, density=density, allowed=[ContentClass.CLUMP])

    def simulate_camera(self, examples: list[RedCellExample], rng: Generator) -> tuple[UInt8Array, FloatArray]:
        return colours.simulate_camera(examples, rng)
