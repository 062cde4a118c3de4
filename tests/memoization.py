"""Per-process caches of pure functions that many tests call with the same arguments."""

import copy
import hashlib
import pickle
from functools import lru_cache, wraps

from bloodfilm import synthetic
from bloodfilm.inference import runtime
from bloodfilm.inference.model import BUNDLED_DIRECTORY

MAX_CACHED_RESULT_COUNT = 1000  # per function


def memoize(function):
    """Cache by the pickled arguments. Each caller gets a deep copy of the result, so it may modify that."""

    @lru_cache(MAX_CACHED_RESULT_COUNT)
    def get_entry(digest):
        return []

    @wraps(function)
    def call_memoized(*arguments, **options):
        entry = get_entry(hashlib.sha256(pickle.dumps((arguments, options))).digest())
        if not entry:
            entry.append(function(*arguments, **options))
        return copy.deepcopy(entry[0])

    return call_memoized


def memoize_bundled_graphs():
    """Create one session for each bundled graph, and run it once for each input. Other graphs are not cached."""
    create_session = runtime.onnxruntime.InferenceSession
    sessions_by_graph = dict.fromkeys(path.read_bytes() for path in BUNDLED_DIRECTORY.glob("*.onnx"))

    def get_session(graph, *arguments, **options):
        if graph not in sessions_by_graph:
            return create_session(graph, *arguments, **options)
        if sessions_by_graph[graph] is None:
            session = create_session(graph, *arguments, **options)
            session.run = memoize(session.run)
            sessions_by_graph[graph] = session
        return sessions_by_graph[graph]

    runtime.onnxruntime.InferenceSession = get_session


def install_caches():
    memoize_bundled_graphs()
    synthetic.generate_film = memoize(synthetic.generate_film)
