"""Model-labelled outlines: SAM 2 draws the cell, and a threshold inside it draws the nucleus."""

import cv2
import numpy as np
import torch

from bloodfilm.training.bundled import corpus

SAM = "facebook/sam2.1-hiera-tiny"
# SAM outlines small objects in a large image better than one object that fills it, so crops go in as a mosaic.
GRID = 4
TILE = 160
INPUT = GRID * TILE
# How far cytoplasm usually reaches past the nucleus, in corpus pixels.
MARGINS = {"platelet": 6, "basophil": 10, "smudge_cell": 10, "blast": 14, "lymphocyte": 14, "erythroblast": 16}


def _make_disc_kernel(radius: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)


def _score_chromatin(density: np.ndarray, red: float = 0.3) -> np.ndarray:
    """High where the stain is purple: red cells and eosinophil granules absorb blue, blue cytoplasm spares green."""
    return cv2.GaussianBlur(density @ np.array([red, 1.0, -0.6], np.float32), (0, 0), 1.5)


def _select_central_components(mask: np.ndarray, max_distance_px: float) -> np.ndarray:
    _, parts, stats, centres = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    near = (np.hypot(*(centres - corpus.SIZE / 2).T) < max_distance_px) & (stats[:, cv2.CC_STAT_AREA] > 60)
    near[0] = False
    return near[parts]


def _make_seed_mask(density: np.ndarray) -> np.ndarray:
    """A rough mask of the central nucleus."""
    score = _score_chromatin(density)
    rough = score > 0.66 * np.quantile(score[85:155, 85:155], 0.95)
    return _select_central_components(
        cv2.morphologyEx(rough.astype(np.uint8), cv2.MORPH_OPEN, _make_disc_kernel(2)), 48
    )


def _fill_largest_component(mask: np.ndarray) -> np.ndarray:
    """The largest part of a mask, without holes or spurs."""
    opened = cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_OPEN, _make_disc_kernel(3))
    contours, _ = cv2.findContours(opened, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest = sorted(contours, key=cv2.contourArea)[-1:]
    return cv2.drawContours(np.zeros_like(opened), largest, -1, 1, cv2.FILLED).astype(bool)


def segment_nucleus(cell: np.ndarray, density: np.ndarray, cell_type: str) -> np.ndarray:
    """The nucleus inside a known outline."""
    if cell_type == "platelet":
        return np.zeros_like(cell)
    lobed = cell_type in ("neutrophil", "eosinophil", "basophil")
    score = _score_chromatin(density, {"eosinophil": 0.8, "neutrophil": 0.3, "basophil": 0.5}.get(cell_type, -0.15))
    if not lobed:  # nucleoli and open chromatin are pale, but small
        score = cv2.morphologyEx(score, cv2.MORPH_CLOSE, _make_disc_kernel(3))
    if cell_type in ("eosinophil", "basophil", "immature_granulocyte"):  # granules are dark too, but small
        score = cv2.morphologyEx(score, cv2.MORPH_OPEN, _make_disc_kernel(2))
    inside = score[cv2.erode(cell.astype(np.uint8), _make_disc_kernel(2)) > 0]
    pale, dark = np.quantile(inside, [0.05, 0.9])
    level = (pale + dark) / 2
    for _ in range(6):
        level = (np.median(inside[inside >= level]) + np.median(inside[inside <= level])) / 2
    # Where the nucleus fills the cell, the two classes would otherwise be its darker and lighter halves.
    level = min(level, (0.78 if lobed else 0.74) * np.median(inside[inside >= level]))
    smooth = cv2.GaussianBlur(((score > level) & cell).astype(np.float32), (0, 0), 1.8) > 0.5
    hole = 70 if lobed else 900
    _, gaps, stats, _ = cv2.connectedComponentsWithStats((~smooth).astype(np.uint8))
    _, parts, sizes, _ = cv2.connectedComponentsWithStats((stats[:, cv2.CC_STAT_AREA] < hole)[gaps].view("u1") | smooth)
    keep = sizes[:, cv2.CC_STAT_AREA] > 0.06 * np.count_nonzero(parts)
    return keep[parts] & (parts > 0) & cell


def compute_solidity(mask: np.ndarray) -> float:
    return float(mask.sum() / max(1.0, cv2.contourArea(cv2.convexHull(cv2.findNonZero(mask.view(np.uint8))))))


class SamSegmenter:
    def __init__(self) -> None:
        from transformers import Sam2Config, Sam2Model

        config = Sam2Config.from_pretrained(SAM)
        config.prompt_encoder_config.image_size = INPUT
        config.vision_config.backbone_feature_sizes = [[INPUT // stride] * 2 for stride in (4, 8, 16)]
        self.sam = Sam2Model.from_pretrained(SAM, config=config).eval()

    def _predict_mask(self, embeddings: list[torch.Tensor], tile: int, prompt_mask: np.ndarray, margin: int) -> tuple:
        """Return SAM's largest mask and its score, for a box prompt `margin` pixels larger than `prompt_mask`."""
        x, y, width, height = cv2.boundingRect(prompt_mask.view(np.uint8))
        top, left = (TILE * index for index in divmod(tile, GRID))
        box = torch.tensor([x - margin, y - margin, x + width + margin, y + height + margin]).clamp(0, corpus.SIZE)
        box = box * TILE / corpus.SIZE + torch.tensor([left, top, left, top])
        output = self.sam(image_embeddings=embeddings, input_boxes=box[None, None])
        logits = output.pred_masks[0, 0, 2, top // 4 :, left // 4 :][: TILE // 4, : TILE // 4].float().numpy()
        mask = _fill_largest_component(cv2.resize(logits, (corpus.SIZE,) * 2, interpolation=cv2.INTER_CUBIC) > 0)
        return mask, float(output.iou_scores[0, 0, 2])

    def _refine_mask(
        self, embeddings: list[torch.Tensor], tile: int, seed: np.ndarray, margin: int
    ) -> np.ndarray | None:
        """SAM's mask stops at the box prompt, so iterate the prompt until the mask converges."""
        mask = seed
        for attempt in range(4):
            previous = mask
            (mask, score) = self._predict_mask(embeddings, tile, mask, 7 if attempt else margin)
            if mask[seed].mean() < 0.93:
                return None
            if attempt and (mask & previous).sum() > 0.96 * (mask | previous).sum():
                return mask if score > 0.92 and compute_solidity(mask) > 0.92 and mask.mean() < 0.5 else None
        return None

    @torch.no_grad()
    @torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())
    def segment_cells(self, densities: list[np.ndarray], types: list[str]) -> list[np.ndarray | None]:
        """The central cell's outline in each of up to 16 crops, or None where SAM is unsure."""
        seeds = [_make_seed_mask(density) for density in densities]
        mosaic = np.ones((GRID * GRID, TILE, TILE, 3), np.float32)
        for tile, (density, seed) in enumerate(zip(densities, seeds, strict=True)):
            gain = np.clip(1.3 / density[seed].mean(), 0.8, 2.5) if seed.any() else 1.0
            mosaic[tile] = cv2.resize(np.exp(-density * gain), (TILE, TILE), interpolation=cv2.INTER_AREA)
        image = torch.from_numpy(mosaic).reshape(GRID, GRID, TILE, TILE, 3).permute(4, 0, 2, 1, 3)
        embeddings = self.sam.get_image_embeddings((image.reshape(1, 3, INPUT, INPUT) * 0.92 - 0.45) / 0.226)
        return [
            self._refine_mask(embeddings, tile, seed, MARGINS.get(name, 20)) if seed.any() else None
            for tile, (seed, name) in enumerate(zip(seeds, types, strict=True))
        ]
