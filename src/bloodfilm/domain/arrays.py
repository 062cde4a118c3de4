"""Array types by kind of element. Docstrings give shapes and units; a plain `np.ndarray` takes several kinds."""

import numpy as np
from numpy.typing import NDArray

type UInt8Array = NDArray[np.uint8]  # pixels and label images
type BoolArray = NDArray[np.bool]
type IntArray = NDArray[np.integer]
type FloatArray = NDArray[np.floating]
type ComplexArray = NDArray[np.complexfloating]  # points as x + iy
type ObjectArray = NDArray[np.object_]  # columns of text
type RecordArray = NDArray[np.void]
