"""The user's `--map FROM=TO` rules, which rename, renumber, merge or drop classes."""

import re
from collections.abc import Iterable, Mapping

from freqseg.errors import FreqsegError
from freqseg.io.colours import parse_colour
from freqseg.io.label_files import ClassId
from freqseg.io.names import normalize_name

type LabelMapping = tuple[tuple[str, str], ...]
type MappingSource = Mapping[str, str | int] | Mapping[int, str | int] | Iterable[str] | None

WILDCARD = "*"
SIDES = ("predicted", "reference")


def parse_label_mapping(rules: MappingSource) -> LabelMapping:
    """Validate a dictionary, or a list of "FROM=TO" strings, and return its (FROM, TO) pairs."""
    if isinstance(rules, Mapping):
        pairs = [(str(source), str(target)) for source, target in rules.items()]
    else:
        texts = [rules] if isinstance(rules, str) else rules or ()
        pairs = [text.rpartition("=")[::2] for text in texts]
    pairs = [(source.strip(), target.strip()) for source, target in pairs]
    targets: dict[tuple[str, ClassId], ClassId] = {}
    for source, target in pairs:
        side, class_text = _split_side(source)
        if not class_text or not normalize_name(target):
            raise FreqsegError(
                f"--map expects FROM=TO, got '{source}{'=' * bool(source)}{target}'. Each is a class name or "
                "a label value, as in --map tumor=tumour or --map 2=1."
            )
        target_key = get_class_key(parse_class_id(target))
        if targets.setdefault((side, get_class_key(parse_class_id(class_text))), target_key) != target_key:
            raise FreqsegError(f"--map gives {source} two different targets. Keep one of them.")
    return tuple(pairs)


def parse_class_id(text: str | int) -> ClassId:
    """Return a label value for an integer or a `#rrggbb` colour, and otherwise the name."""
    text = str(text).strip()
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        return parse_colour(text)
    return int(text) if re.fullmatch(r"-?\d{1,10}", text) else text


def get_class_key(class_id: ClassId) -> ClassId:
    """Return the key by which classes are compared. Names ignore case, spacing and punctuation."""
    return class_id if isinstance(class_id, int) else normalize_name(class_id) or class_id


def select_rules(mapping: LabelMapping, side: str = "reference") -> dict[ClassId, ClassId]:
    """Return the rules for one of `SIDES`, as targets by class key. Training labels are references."""
    rules: dict[ClassId, ClassId] = {}
    for source, target in mapping:
        rule_side, class_text = _split_side(source)
        key = get_class_key(parse_class_id(class_text))
        if rule_side == side or (not rule_side and key not in rules):
            rules[key] = parse_class_id(target)
    return rules


def restrict_permutation(mapping: LabelMapping) -> LabelMapping:
    """Restrict rules such as `1=2, 2=1` to the predictions, since on both sides they would cancel out."""
    rules = select_rules(tuple(rule for rule in mapping if not _split_side(rule[0])[0]))
    targets = {key: get_class_key(target) for key, target in rules.items()}
    if all(targets.get(target, target) == target for target in targets.values()):
        return mapping
    return tuple((s if _split_side(s)[0] else f"predicted:{s}", target) for s, target in mapping)


def _split_side(source: str) -> tuple[str, str]:
    side, _, class_text = source.partition(":")
    return (side, class_text.strip()) if side in SIDES else ("", source)
