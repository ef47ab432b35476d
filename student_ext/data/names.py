"""The names by which columns and splits are known."""

import re

# Best first, and as `plain` spells them.
LABEL_COLUMNS = ("label", "labels", "givenlabel", "noisylabel", "cls")
PATH_COLUMNS = ("path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img")
ID_COLUMNS = ("id", "sampleid", "imageid")
KNOWN_COLUMNS = (*LABEL_COLUMNS, *PATH_COLUMNS, *ID_COLUMNS, "text", "sentence", "split", "class")
SPLIT_WORD = "train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|holdout"
UNLABELLED_SPLIT = "unlabelled"
_SPLIT = re.compile(rf"(?<![a-z])({SPLIT_WORD})(?:set|data|images?|img|\d+)?(?![a-z])")


def plain(name: str) -> str:
    return re.sub(r"[\s_#.-]", "", name.casefold())


def split_name(text: str, within: bool = False) -> str | None:
    """The split that `text` names, or with `within` that it mentions, as seg_train does."""
    match = _SPLIT.search(text.lower()) if within else _SPLIT.fullmatch(plain(text))
    return match[1].removesuffix("ing") if match else None


def part_name(text: str) -> str | None:
    """The split that a shard's name or a cell mentions, which may be that of unlabelled rows."""
    unlabelled = re.search("unsup(ervised)?(?![a-z])|unlabell?ed", text.lower())
    return UNLABELLED_SPLIT if unlabelled else split_name(text, within=True)


def flagged_split(column: str) -> str | None:
    """The split whose rows a column such as is_valid marks."""
    return split_name(plain(column).removeprefix("is"))
