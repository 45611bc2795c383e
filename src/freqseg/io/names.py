"""Naming conventions: which names mark a label, an image or a channel, and which belong together."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

from freqseg.errors import FreqsegError
from freqseg.io.formats import get_extension

IMAGE_DIRECTORIES = ("images", "imagestr", "image", "imgs", "img", "scans", "volumes", "jpegimages")
# These names state that a directory holds the labels, whatever else lies beside it.
EXPLICIT_LABEL_DIRECTORIES = ("labels", "labelstr", "segmentationclass")
LABEL_DIRECTORIES = (
    *EXPLICIT_LABEL_DIRECTORIES,
    *("label", "masks", "mask", "segmentations", "segmentation", "annotations", "gt", "structures"),
)

# One side, view, phase, slice or tile of an examination. For case-folded names.
PART_PATTERN = (
    r"(?:l|r|left|right|od|os|ed|es|[24]ch|cc|mlo)(?:[-_ ]?eye)?"
    r"|(?:slice|frame|phase|visit|session|ses|run|time|tp|patch|tile|crop|aug|z|t)[-_ ]?\d+"
)

_LABEL_WORDS = (
    r"segmentations?|segs?|masks?|msk|labels?|labelmap|annotations?|gt|ground[-_ ]?truths?|manual1?"
    r"|pred|prediction"
)
_IMAGE_WORDS = r"image|imaging|img|volume"


def _compile_affix(words: str, suffix_only_words: str = "(?!)") -> re.Pattern[str]:
    """Match one of `words` as the whole name, as a suffix (`a_seg`) or as a prefix (`seg_a`, `label01`)."""
    suffix = rf"(?:(?:^|[-_. ]+)(?:{words}|{suffix_only_words}))+$"
    return re.compile(rf"{suffix}|^(?:{words})(?:[-_. ]+|(?=\d))", re.IGNORECASE)


_LABEL_AFFIX = _compile_affix(_LABEL_WORDS)
_IMAGE_AFFIX = _compile_affix(_IMAGE_WORDS, "training|test")
_LABEL_WORD = re.compile(rf"(?<![a-z])(?:{_LABEL_WORDS})(?![a-z])", re.IGNORECASE)
_PLACEHOLDER_NAME = re.compile(r"(?:segment|label|class|roi|channel|foreground)?\d*")


def get_stem(path: Path) -> str:
    """Return the file name without the extension of its image format."""
    return strip_extension(path.name)


def strip_extension(name: str) -> str:
    return name[: len(name) - len(get_extension(Path(name)))]


def is_label_name(name: str) -> bool:
    """Whether a name starts or ends with a word such as `mask` or `GT`."""
    return bool(_LABEL_AFFIX.search(name))


def has_label_word(name: str) -> bool:
    """Whether a word such as `mask` or `GT` occurs anywhere in a name."""
    return bool(_LABEL_WORD.search(name))


def strip_label_words(name: str) -> str:
    return _LABEL_WORD.sub("", name).strip("-_. ")


def get_case_key(name: str) -> str:
    """Return the case that an image's or a label's name refers to. Empty for `image` or `mask` alone."""
    for step in _MATCHING_STEPS:
        name = step(name)
    return name


def list_prefixes(name: str) -> list[str]:
    """Return the prefixes of a name that end before a separator, longest first."""
    return [name[: match.start()] for match in re.finditer(r"(?<=[^-_. ])[-_. ]", name)][::-1]


def normalize_name(name: str) -> str:
    """Return the key by which class and channel names are compared: letters and digits, case-folded."""
    return re.sub(r"[^\w+]|_", "", unicodedata.normalize("NFKC", name).casefold())


def is_placeholder_name(name: str) -> bool:
    """Whether a class or channel name is a tool's default, such as `Segment_1` or `1`, and so no name."""
    return bool(_PLACEHOLDER_NAME.fullmatch(normalize_name(name)))


def format_names(names: Iterable[object], max_count: int = 5) -> str:
    texts = list(map(str, names))
    return ", ".join(texts[:max_count]) + (f" and {len(texts) - max_count} more" if texts[max_count:] else "")


def make_absolute(path: Path) -> Path:
    """Resolve `.` and `..` but no symbolic link, whose target may hold a patient's name."""
    shell_directory = Path(os.environ.get("PWD", ""))  # Unlike os.getcwd(), PWD keeps symbolic links.
    if shell_directory.is_absolute() and os.path.realpath(shell_directory) == os.path.realpath(os.curdir):
        path = shell_directory / path
    return Path(os.path.abspath(path))  # noqa: PTH100


def group_by[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def list_directory(directory: Path) -> list[Path]:
    """Return a directory's sorted entries, without the hidden ones that systems and archives leave."""
    try:
        return sorted(p for p in directory.iterdir() if not p.name.startswith(".") and p.name != "__MACOSX")
    except OSError as error:
        raise FreqsegError(
            f"Cannot open the directory {directory}: {error.strerror}. Check the path."
        ) from error


def list_image_files(directory: Path) -> list[Path]:
    return [path for path in list_directory(directory) if get_extension(path) and not path.is_dir()]


_MATCHING_STEPS: tuple[Callable[[str], str], ...] = (
    lambda name: unicodedata.normalize("NFC", name).casefold(),
    lambda name: _LABEL_AFFIX.sub("", name),
    # Slicer appends to the whole name of the scan's file: `Case04.nii.gz.seg.nrrd`.
    lambda name: _LABEL_AFFIX.sub("", strip_extension(name)),
    lambda name: name.removesuffix("_0000"),
    lambda name: _IMAGE_AFFIX.sub("", name),
)


def match_names(first: Sequence[str], second: Sequence[str]) -> dict[int, int]:
    """Pair indices of `first` with indices of `second`. A name with two candidates stays unpaired.

    Closer matches take precedence, so `slice_0000` pairs with `slice_0000_mask` before `_0000` is removed.
    """
    pairs: dict[int, int] = {}
    left, right = dict(enumerate(first)), dict(enumerate(second))
    for step in _MATCHING_STEPS:
        left, right = ({index: step(name) for index, name in keys.items()} for keys in (left, right))
        candidates = group_by(right, right.__getitem__)
        for key, indices in group_by(left, left.__getitem__).items():
            if len(indices) == len(candidates.get(key, ())) == 1:
                pairs[indices[0]] = candidates[key][0]
                del left[indices[0]], right[candidates[key][0]]
    return pairs
