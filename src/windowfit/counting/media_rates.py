"""Each provider's published rule for the token count of an image, and its rates for PDF pages and recordings."""

import math
from dataclasses import dataclass

type Dimensions = tuple[int, int]
"""The width and height of an image, in pixels."""

_TILE_PIXELS = 512
_TILED_MAX_LONG_SIDE_PIXELS = 2048
_TILED_MAX_SHORT_SIDE_PIXELS = 768

_CROP_TOKENS = 258
_SINGLE_CROP_MAX_PIXELS = 384
_MIN_CROP_PIXELS = 256
_MAX_CROP_PIXELS = 768
_CROPS_PER_SHORT_SIDE = 1.5

_TOKENS_BY_RESOLUTION = {"ultra": 2240, "low": 280, "medium": 560}
_DEFAULT_RESOLUTION_TOKENS = 1120


def _scale_down(dimensions: Dimensions, scale: float) -> Dimensions:
    """Return `dimensions` multiplied by `scale`, or unchanged if that would enlarge them."""
    if scale >= 1:
        return dimensions
    width, height = dimensions
    return max(int(width * scale), 1), max(int(height * scale), 1)


def _count_squares(dimensions: Dimensions, side_pixels: int) -> int:
    """Return the number of squares with sides of `side_pixels` that cover an image."""
    width, height = dimensions
    return math.ceil(width / side_pixels) * math.ceil(height / side_pixels)


@dataclass(frozen=True, slots=True)
class TileRule:
    """OpenAI's older rule: limit the long side, then the short side, and count the tiles."""

    base_tokens: int
    tokens_per_tile: int

    def count_tokens(self, dimensions: Dimensions | None, detail: str) -> float:
        if detail == "low":
            return self.base_tokens
        dimensions = dimensions or (_TILED_MAX_LONG_SIDE_PIXELS, _TILED_MAX_SHORT_SIDE_PIXELS)
        dimensions = _scale_down(dimensions, _TILED_MAX_LONG_SIDE_PIXELS / max(dimensions))
        dimensions = _scale_down(dimensions, _TILED_MAX_SHORT_SIDE_PIXELS / min(dimensions))
        return self.base_tokens + self.tokens_per_tile * _count_squares(dimensions, _TILE_PIXELS)


@dataclass(frozen=True, slots=True)
class PatchRule:
    """A rate per square patch, after the image is scaled down to at most `max_patches`."""

    patch_pixels: int
    max_patches: int
    tokens_per_patch: float = 1
    base_tokens: int = 0
    max_side_pixels: float = math.inf
    max_patches_with_detail: int | None = None
    """Replaces `max_patches` if the request sets `detail` to `high` or `low`."""

    def count_tokens(self, dimensions: Dimensions | None, detail: str) -> float:
        patch_count = self.max_patches
        if self.max_patches_with_detail and detail in ("high", "low"):
            patch_count = self.max_patches_with_detail
        if dimensions:
            dimensions = _scale_down(dimensions, self.max_side_pixels / max(dimensions))
            patch_count = min(_count_squares(dimensions, self.patch_pixels), patch_count)
        return self.base_tokens + math.ceil(patch_count * self.tokens_per_patch)


@dataclass(frozen=True, slots=True)
class CropRule:
    """Gemini 2: a small image is one crop, and a larger one is also divided into square crops."""

    max_crops: int

    def count_tokens(self, dimensions: Dimensions | None, detail: str) -> float:
        if "low" in detail or "medium" in detail:
            return _CROP_TOKENS
        if not dimensions:
            return _CROP_TOKENS * self.max_crops
        if max(dimensions) <= _SINGLE_CROP_MAX_PIXELS:
            return _CROP_TOKENS
        crop_pixels = min(max(int(min(dimensions) / _CROPS_PER_SHORT_SIDE), _MIN_CROP_PIXELS), _MAX_CROP_PIXELS)
        return _CROP_TOKENS * min(1 + _count_squares(dimensions, crop_pixels), self.max_crops)


@dataclass(frozen=True, slots=True)
class ResolutionRule:
    """Gemini 3: a fixed count per resolution level, independent of the dimensions."""

    def count_tokens(self, dimensions: Dimensions | None, detail: str) -> float:
        for resolution, tokens in _TOKENS_BY_RESOLUTION.items():
            if resolution in detail:
                return tokens
        return _DEFAULT_RESOLUTION_TOKENS


type ImageRule = TileRule | PatchRule | CropRule | ResolutionRule
"""`count_tokens(dimensions, detail)` returns the count of an image, or the maximum if `dimensions` is None."""


@dataclass(frozen=True, slots=True)
class MediaRates:
    """The token rates of attachments for one model family."""

    image: ImageRule
    """The rule for the estimate."""
    alternative_image_rules: tuple[ImageRule, ...] = ()
    """The rules of other hosts or versions. The upper bound is the maximum over these and `image`."""
    page_tokens: int | None = None
    """The count of a PDF page without its text, or None if a page is counted as an image."""
    audio_tokens_per_second: int = 32
    video_tokens_per_second: int = 300


# Claude 3 billed one token per 750 pixels, which is slightly more than one per patch.
CLAUDE = MediaRates(
    PatchRule(patch_pixels=28, max_patches=1568, base_tokens=4, max_side_pixels=1568),
    (PatchRule(patch_pixels=28, max_patches=1568, tokens_per_patch=1.06, base_tokens=4, max_side_pixels=1568),),
)
CLAUDE_4_7 = MediaRates(PatchRule(patch_pixels=28, max_patches=4784, base_tokens=4, max_side_pixels=2576))
GEMINI_2 = MediaRates(CropRule(max_crops=13), page_tokens=258)
GEMINI_2_5 = MediaRates(CropRule(max_crops=1), (CropRule(max_crops=13),), page_tokens=258)
GEMINI_3 = MediaRates(ResolutionRule(), page_tokens=560)
QWEN = MediaRates(PatchRule(patch_pixels=28, max_patches=16384, base_tokens=2))
UNKNOWN = MediaRates(
    PatchRule(patch_pixels=28, max_patches=1568, base_tokens=4),
    (PatchRule(patch_pixels=16, max_patches=4784, base_tokens=300),),
)

_OPENAI_AUDIO_TOKENS_PER_SECOND = 10
_OPENAI_DEFAULT_IMAGE_RULE = TileRule(base_tokens=85, tokens_per_tile=170)
# For models before gpt-5.2. The first key that occurs in the model name applies.
_OPENAI_IMAGE_RULES: dict[str, ImageRule] = {
    "4o-mini": TileRule(base_tokens=2833, tokens_per_tile=5667),
    "4.1-mini": PatchRule(patch_pixels=32, max_patches=1536, tokens_per_patch=1.62, base_tokens=1),
    "4.1-nano": PatchRule(patch_pixels=32, max_patches=1536, tokens_per_patch=2.46, base_tokens=1),
    "o4-mini": PatchRule(patch_pixels=32, max_patches=1536, tokens_per_patch=1.72, base_tokens=1),
    "5-mini": PatchRule(patch_pixels=32, max_patches=1536, tokens_per_patch=1.2, base_tokens=1),
    "5-nano": PatchRule(patch_pixels=32, max_patches=1536, tokens_per_patch=1.5, base_tokens=1),
    "gpt-5": TileRule(base_tokens=70, tokens_per_tile=140),
    "o1": TileRule(base_tokens=75, tokens_per_tile=150),
    "o3": TileRule(base_tokens=75, tokens_per_tile=150),
}


def get_openai_rates(name: str, version: tuple[int, int]) -> MediaRates:
    """Return the rates of the OpenAI model with the lower-case `name` and the GPT `version`."""
    return MediaRates(_get_openai_image_rule(name, version), audio_tokens_per_second=_OPENAI_AUDIO_TOKENS_PER_SECOND)


def _get_openai_image_rule(name: str, version: tuple[int, int]) -> ImageRule:
    if version < (5, 2):
        return next((rule for key, rule in _OPENAI_IMAGE_RULES.items() if key in name), _OPENAI_DEFAULT_IMAGE_RULE)
    if version < (5, 5):
        max_patches = 2500
    elif version == (5, 5):
        max_patches = 10_000
    else:
        max_patches = 30_000
    return PatchRule(
        patch_pixels=32, max_patches=max_patches, tokens_per_patch=1.2, base_tokens=1, max_patches_with_detail=2500
    )
