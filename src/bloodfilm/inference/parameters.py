"""The parameters that describe a model's networks. A card of format 3 lists them all.

The defaults are the values that release 0.4 applied to every model, so they are the migration of earlier cards and must
never change. A retrained network sets its own values in its card.
"""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

Probability = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]
Curve = tuple[tuple[float, ...], tuple[float, ...]]  # x and y for `np.interp`


@dataclass(frozen=True)
class BlastConfig:
    """The classifier's errors on blasts, as `white_cells.blasts` compensates for them."""

    # Added to a cell's log odds, by its nuclear area over that of the film's lymphocytes, and by its N:C ratio.
    log_odds_by_nucleus_area: Curve = ((0.8, 1.3, 1.55), (-2.0, 0.0, 0.7))
    log_odds_by_nc_ratio: Curve = ((0.58, 0.7, 0.8), (-2.0, 0.0, 1.5))
    unsized_types: tuple[str, ...] = ()  # predicted types that get neither term
    max_discount: NonNegative = 2.5  # in log odds
    min_adjusted_probability: Probability = 0.16  # of a cell that was more likely a blast than not
    # Factors on `Calibration.possible_blast`, by predicted type. Monocytes are few, and hide most missed blasts.
    marking_factors: dict[str, NonNegative] = field(default_factory=lambda: {"monocyte": 1 / 3})
    guard_odds_factor: Positive = 0.2  # on the odds from an adapted model's parent
    # Subtracted from a suspect's log odds as evidence for the film, by its relative nuclear area.
    discount_by_nucleus_area: Curve = ((1.2, 1.4), (2.0, 0.0))
    weight_by_log_odds: Curve = ((0.0, 2.0), (0.0, 1.0))  # a suspect's weight as evidence, in cells
    training_odds: Positive = 0.2  # of blasts among the mononuclear training cells
    # The expected weight of false suspects, for each cell and for each cell beyond the usual share.
    false_per_mononuclear: NonNegative = 0.008
    false_per_reactive: NonNegative = 0.12
    usual_mononuclear_share: Probability = 0.5  # of the film's cells
    false_per_excess_mononuclear: NonNegative = 0.04
    usual_reactive_share: Probability = 0.12  # of the normal mononuclear cells
    false_per_excess_reactive: NonNegative = 0.3
    # The alert needs this weight, plus this many Poisson standard deviations, above the expected weight.
    min_alert_weight: NonNegative = 0.5
    alert_deviations: NonNegative = 0.6
    # Blasts dominate a film if most mononuclear cells, and this many, reach this probability.
    min_dominant_count: int = 5
    dominant_probability: Probability = 0.5
    dominant_marking_probability: Probability = 0.02  # marks a cell in a film that blasts dominate
    # APL is suggested when this many blasts, and this share of them, have the subtype `abnormal_promyelocyte`.
    min_apl_count: int = 2
    min_apl_share: Probability = 0.4
    min_apl_film_share: Probability = 0.04  # of all cells; a left shift has a few normal promyelocytes


@dataclass(frozen=True)
class MixtureConfig:
    """The priors of the film-level mixture model. Means and scales are in log odds of a blast."""

    normal_mean: float = -4.5  # the mean score of a film's normal mononuclear cells
    normal_mean_sd: Positive = 2.0  # between films of unknown labs
    film_sd: Positive = 0.7  # the part of it that remains between films of one lab
    blast_mean: float = 1.5  # of a patient's blasts, where the normal cells have `normal_mean`
    blast_mean_sd: Positive = 1.3
    blast_film_sd: Positive = 1.0
    blast_mean_slope: float = -0.5  # poor images move both means towards 0
    min_separation: Annotated[float, Meta(ge=0, le=10)] = 2.0  # of the two means
    score_scale: Annotated[float, Meta(ge=0.1)] = 0.75  # of the logistic distribution of scores within a film
    outlier_rate: Probability = 0.015  # of normal cells that score as blasts do
    blast_film_prior: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    lymphocytosis_prior: Annotated[float, Meta(gt=0, le=1)] = 0.05  # of any other share than `usual_share`
    usual_share: Probability = 0.38  # of mononuclear cells among normal white cells
    usual_share_sd: Positive = 0.13
    max_effective_cells: Positive = 150  # the likelihood counts for at most this many independent cells
    # Cells shrink in a thick film, and its blasts then score as lymphocytes. This is added to all the film's scores.
    score_by_median_nucleus_um2: Curve = ((0.0, 1.0), (0.0, 0.0))
    # Monoblasts and abnormal promyelocytes pass for monocytes, which are seldom common otherwise. By the monocytes'
    # share of the white cells, this is added to their scores and to the log odds of `blast_film_prior`.
    log_odds_by_monocyte_share: Curve = ((0.0, 1.0), (0.0, 0.0))


@dataclass(frozen=True)
class WhiteCellConfig:
    """The white-cell classifier's other thresholds."""

    competing_probability: Probability = 0.15  # of abnormal types in a mature cell, or the reverse: it is doubtful
    plausible_probability: Probability = 0.05  # a doubtful cell widens the limits of each type that reaches it
    sure_confidence: Probability = 0.9  # one unreviewed cell with this confidence may raise a flag
    min_unsure_count: int = 3  # without such a cell, a flag needs this many cells,
    min_unsure_share: Probability = 0.02  # and this share of the white cells
    min_sharpness: NonNegative = 0.23  # about a Gaussian blur of 0.5 µm, past which classification fails
    # The neck ratio that separates a neutrophil's lobes, by its probability of being segmented.
    neck_by_segmented_probability: Curve = ((0.0, 0.4), (0.3, 0.7))
    # A detection is accepted on the sum of both networks' log odds. The detector's scores stay nearer to a half.
    detector_weight: NonNegative = 2.0
    min_acceptance_log_odds: float = 1.0
    weak_detection_score: Probability = 0.5


@dataclass(frozen=True)
class Calibration:
    """How the white-cell classifier's logits become a classification."""

    temperatures: dict[str, Annotated[float, Meta(gt=0, lt=100)]] = field(default_factory=dict)  # by head
    type_offsets: dict[str, float] = field(default_factory=dict)  # added to the logits of types
    possible_blast: Probability = 0.1  # minimum blast probability
    doubtful: Probability = 0.5  # a lower confidence is doubtful
    unfamiliar: Probability = 0.5  # minimum unfamiliarity
    second_look: Probability = 0.0  # a lower confidence triggers test-time augmentation
    blasts: BlastConfig = field(default_factory=BlastConfig)
    mixture: MixtureConfig | None = None  # None for a model whose scores were not measured across labs
    white_cells: WhiteCellConfig = field(default_factory=WhiteCellConfig)


@dataclass(frozen=True)
class DetectorConfig:
    """The detector's input scale and thresholds."""

    um_per_px: Positive = 0.4
    min_scores: tuple[Probability, Probability, Probability] = (0.3, 0.35, 0.35)  # white cell, red cell, platelet
    candidate_score: Probability = 0.08
    clear_score: Probability = 0.4
    promising_evidence: float = 0.3
    min_evidence: float = 0.8
    sure_evidence: float = 0.97
    # A white-cell candidate gets at least this score if it is this much more purple than the red cells, in log units.
    nucleated_score: Probability = 0.0
    min_nuclear_contrast: float = 0.4


# Stomatocytes are raised, since many of the training examples look normal.
_TRAINING_SHARES = {
    **dict.fromkeys(("schistocyte", "spherocyte", "target_cell", "teardrop", "elliptocyte"), 0.056),
    **{"echinocyte": 0.056, "acanthocyte": 0.056, "stomatocyte": 0.14, "sickle_cell": 0.056, "hypochromic": 0.056},
    **{"normal": 0.26, "unreadable": 0.16},
}


@dataclass(frozen=True)
class RedCropConfig:
    """The input that both red-cell networks share."""

    size_px: Annotated[int, Meta(ge=32, le=256, multiple_of=8)] = 64
    um_per_px: Annotated[float, Meta(ge=0.05, le=0.5)] = 0.225
    # A normalised crop is uint8: glass has these levels, and the film's red cells lie one step above the first.
    glass_levels: tuple[float, float, float] = (16.0, 128.0, 128.0)
    red_cell_step: Positive = 48.0


@dataclass(frozen=True)
class RedShapeConfig:
    """The outputs and errors of the red-cell shape network."""

    labels: tuple[str, ...] = tuple(_TRAINING_SHARES)  # names in the finding table, in output order
    training_shares: tuple[Positive, ...] = tuple(_TRAINING_SHARES.values())  # by label
    min_share: Probability = 0.01  # floor on a film's estimated share, so that a rare shape is still named
    max_fragment_share: Probability = 1.0  # ceiling on that of schistocytes, which otherwise absorb similar shapes
    # The screening network settles a cell's shape above this joint probability of a normal or unreadable cell.
    screening_probability: Probability = 1.0
    tta_threshold: Probability = 0.0  # a less probable pointed or spiculated shape gets test-time augmentation
    # A cell this wide and this pale in its centre is rarely a schistocyte.
    ring_diameter_um: float = 5.3
    ring_pallor: float = 0.6
    ring_discount: Probability = 0.05
    # An elliptocyte this wide and with less pallor than this is two overlapping cells.
    pair_diameter_um: float = 7.9
    pair_pallor: float = 0.35
    min_sizing_confidence: Probability = 0.9  # a less confident cell often touches another, so its size is wrong
    # This share of a shape that the outline contradicts goes to `unreadable`, for a cell with no second choice.
    unreadable_fallback: Probability = 0.02
    # A schistocyte is smaller than the first area; from the second, it is also less solid than a smooth oval.
    max_fragment_area_um2: Positive = 40.0
    min_oval_area_um2: Positive = 24.0
    min_oval_solidity: Probability = 0.965
    # A less probable uninfected red cell is no sickle cell: fibres and eyepiece pointers have that shape too.
    min_sickle_clean_probability: Probability = 0.0
    min_sickle_elongation: Positive = 1.5  # length over width
    # An elliptocyte this long and elongated is a boat form if it fills less than this share of its rectangle.
    boat_length_um: Positive = 10.0
    boat_elongation: Positive = 2.2
    max_boat_extent: Probability = 0.72
    # Sickle cells below a grade raise a flag only above both of these, which other films reach.
    false_sickle_count: int = 3
    false_sickle_percent: NonNegative = 0.4
    max_elliptocytes_per_sickle_cell: Positive = 20.0  # with more, a few pointed cells belong to an elliptocytosis
    # Spherocytes against the other cells of their area: at most this wide, and this much denser for their width.
    max_spherocyte_width: Positive = 1.0
    min_spherocyte_compactness: Positive = 1.09
    # The same for each single spherocyte, against the normal cells of its area.
    max_spherocyte_cell_width: Positive = 0.95
    min_spherocyte_cell_compactness: Positive = 1.15
    # A film is poor with fewer readable cells, or more echinocytes among them, than these shares.
    min_readable_share: Probability = 0.4
    max_echinocyte_share: Probability = 0.3
    # If the median area has a lower share of echinocytes (or of target cells) than the first, an area with a higher
    # share than the second is not assessed.
    patchy_echinocyte_share: Probability = 0.0
    min_patch_share: Probability = 0.3


@dataclass(frozen=True)
class RedStainConfig:
    """The outputs and errors of the network that separates red cells, infected cells, platelets and dirt."""

    labels: tuple[str, ...] = ("red_cell", "infected", "platelet", "clump", "white_cell", "dirt")  # in output order
    # Factors on the outputs, by the detector's class.
    origin_weights: dict[str, tuple[NonNegative, ...]] = field(
        default_factory=lambda: {
            "white_cell": (0.2, 0.2, 0.1, 0.05, 1.0, 1.0),
            "red_cell": (1.0, 1.0, 0.1, 0.02, 0.1, 0.1),
            "platelet": (0.2, 0.05, 1.0, 0.1, 0.1, 1.0),
            "missed": (0.3, 0.1, 0.2, 0.05, 1.0, 1.0),
        }
    )
    min_red_cell_probability: Probability = 0.8  # below it, dirt or a platelet could pass for a fragment
    screening_probability: Probability = 1.0  # of an uninfected red cell, above which the screening network settles it
    min_clump_probability: Probability = 0.9
    max_clump_red_probability: Probability = 0.15  # the clump head also accepts some stacks of dark red cells
    tta_threshold: Probability = 0.2  # probability of infection that triggers test-time augmentation
    suspect_probability: Probability = 0.9  # of infection, unless the lab's rules set `suspect_from`
    thumbnail_probability: Probability = 0.1  # of infection, from which a cell keeps a thumbnail
    min_platelet_probability: Probability = 0.0  # a less probable platelet is a speck
    min_platelet_um: NonNegative = 1.3  # a smaller platelet is a speck
    min_cluster_probability: Probability = 0.5  # of a platelet or a clump, for an object to join a cluster
    # A white-cell candidate is dropped above this probability of a red cell, or of a platelet or clump. 1 drops none.
    non_white_probability: Probability = 1.0
    # The same for a lymphocyte or a possible blast, with the probability of infection.
    lymphoid_infected_probability: Probability = 1.0
    # A white-cell candidate this many times denser than its area's red cells has a nucleus: no parasite or platelet.
    min_nucleus_density: Positive | None = None
    # A candidate that is surely a red cell and less dense than this has none, and is not given to the classifier.
    max_red_cell_density: NonNegative = 0.0
    # A cell's log odds of infection fall by this factor times its area's excess background, within a range.
    background_weight: NonNegative = 0.0
    usual_background_log_odds: float = -2.0
    background_shift_range: tuple[float, float] = (-1.0, 3.0)
    # Where a film has more suspects than an uninfected one, every cell's log odds rise by this factor times the
    # relative excess, to at most `max_film_shift` above the network's own.
    film_prior_weight: NonNegative = 0.0
    max_film_shift: NonNegative = 2.2
    stage_labels: tuple[str, ...] = ()  # keys of PARASITE_STAGES, in output order; empty without a `stages` output
    # A stage is suggested if this share of the infected cells has it with this probability.
    min_stage_probability: Annotated[float, Meta(gt=0, le=1)] = 0.7
    min_stage_share: Probability = 0.1
    # A suspect weighs 1, plus this much per unit of log odds above `suspect_probability`, up to the maximum.
    suspect_margin_weight: NonNegative = 0.0
    max_suspect_weight: Positive = 3.0
    # Parasite suspects raise an alert only if they weigh more than both of these, which uninfected films reach.
    false_suspect_count: int = 2
    false_suspects_per_1000: NonNegative = 2.0
    min_alert_weight: NonNegative = 0.0  # and more than this, which a few platelets on cells reach in a small film
    max_dirt_per_red_cell: Positive = 0.22  # a film with more is poor
    # An area is unstained if its red cells' green density exceeds their lowest by less than this.
    min_stain_chroma: NonNegative = 0.0


@dataclass(frozen=True)
class RedCellConfig:
    shapes: RedShapeConfig = field(default_factory=RedShapeConfig)
    stain: RedStainConfig = field(default_factory=RedStainConfig)
    crops: RedCropConfig = field(default_factory=RedCropConfig)
