"""Takes labels and splits from the names of directories.

A directory that holds images is a class, named by its path. A split is recognized among sibling
directories, never from one name alone, and is no part of a label. So train/train/1.png has the
split "train" and the label "train".
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tfsgen.data.reader.files import Directory
from tfsgen.data.reader.records import Listing, Record
from tfsgen.data.reader.split_names import TRAIN, UNLABELLED, match_split_name, parse_split

type LabelParts = tuple[str, ...]

# As the only directory in a split, these name no class: test/images/1.png, test/unknown/1.png.
_CONTAINER_NAMES = frozenset({"images", "imgs", "img", "data", "all", "unknown"})


@dataclass(frozen=True)
class DirectoryLayout:
    """The labels and splits that a tree's directories give.

    Attributes:
        listing: The tree's images.
        errors: Why these labels cannot be trusted. They do not apply if a table has the labels.
    """

    listing: Listing
    errors: list[str]


def read_directory_layout(root: Directory, strip_wrappers: bool) -> DirectoryLayout:
    """Labels the images of a tree.

    Args:
        root: The tree.
        strip_wrappers: Leave outer directories that hold every class out of the labels, such as
            the one that zipping a directory adds. Those that hold splits are always left out.
    """
    chain = [root]
    while (child := _get_only_child(chain[-1])) and not _find_splits(chain[-1], is_top=True):
        chain.append(child)
    splits = _find_splits(chain[-1], is_top=True)
    walker = _LayoutWalker()
    if splits:
        walker.visit_splits(chain[-1], splits, ())
    else:
        # A chain that ends in images ends in the only class, which is no wrapper.
        wrappers = [directory for directory in chain if not directory.images] or [root]
        walker.visit(wrappers[-1] if strip_wrappers else root, (), None)
    return DirectoryLayout(Listing(walker.records, tuple(walker.notes)), walker.errors)


@dataclass
class _LayoutWalker:
    records: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def visit(self, directory: Directory, label_parts: LabelParts, split: str | None) -> None:
        """Adds the images below `directory`, whose own label has the parts `label_parts`."""
        if split is None and (splits := _find_splits(directory, is_top=False)):
            self.visit_splits(directory, splits, label_parts)
            return
        self._check_not_mixed(directory)
        label = "/".join(label_parts) or None
        self.records += [Record(file, label, split) for file in directory.images]
        if split is None:
            self.errors += _describe_ambiguous_split(directory)
        for child in directory.subdirectories:
            if child.has_images:
                self.visit(child, (*label_parts, child.name), split)
            elif not directory.images:
                self._skip_empty_class(child)

    def visit_splits(
        self, parent: Directory, splits: dict[Directory, str], label_parts: LabelParts
    ) -> None:
        """Adds the images below `parent`, whose children in `splits` are split directories."""
        self._check_not_mixed(parent)
        contents = {directory: _skip_containers(directory) for directory in splits}
        class_names = {name for content in contents.values() for name in _list_names(content)}
        for child in parent.image_subdirectories:
            content = contents.get(child, child)
            if child in splits and splits[child] == UNLABELLED:
                self._add_unlabelled(child, UNLABELLED)
            elif child in splits and (content.image_subdirectories or not class_names):
                # Where no split has classes inside, the class is above them: cat/train/1.png.
                self.visit(content, label_parts, splits[child])
            elif child in splits:
                self._add_unlabelled(child, splits[child])
            elif child.name in class_names:
                self.visit(child, (*label_parts, child.name), None)
            elif class_names & _list_names(child):
                self.visit(child, label_parts, child.name)
            else:
                self._add_unlabelled(child, UNLABELLED)
                self.notes.append(f"Skipped {child.path}: it is neither a split nor inside one.")

    def _add_unlabelled(self, directory: Directory, split: str) -> None:
        self.records += [Record(file, None, split) for file in directory.list_images()]

    def _check_not_mixed(self, directory: Directory) -> None:
        if directory.images and directory.image_subdirectories:
            self.errors.append(
                f"{directory.images[0]} is not in a class directory of its own: {directory.path} "
                f"holds both images and {directory.image_subdirectories[0].name}/, a directory of "
                "images. Move one of the two."
            )

    def _skip_empty_class(self, directory: Directory) -> None:
        if other_files := directory.list_files():
            self.errors.append(
                f"{directory.path} holds no images, only files in formats that tfsgen does not "
                f"read, such as {other_files[0].name}. Add images, or remove the directory."
            )
        else:
            self.notes.append(f"Skipped the class directory {directory.path}: it is empty.")


def _get_only_child(directory: Directory) -> Directory | None:
    """Returns the subdirectory that holds all images below `directory`, if one does."""
    children = directory.image_subdirectories
    return children[0] if len(children) == 1 and not directory.images else None


def _list_names(directory: Directory) -> set[str]:
    return {child.name for child in directory.image_subdirectories}


def _find_splits(parent: Directory, is_top: bool) -> dict[Directory, str]:
    """Returns the children of `parent` that are splits. `is_top`: it holds the whole dataset."""
    children = parent.image_subdirectories
    names = {child: name for child in children if (name := match_split_name(child.name))}
    splits = {child: name.split for child, name in names.items()}
    affixes = {name.affix for name in names.values()}
    has_classes = any(child.image_subdirectories for child in names)
    are_all_splits = len(names) == len(children)
    if len(set(splits.values())) > 1:
        # bullet_train/1.png and blood_test/1.png are classes; seg_train/ and seg_test/ are not.
        if has_classes:
            return splits if len(affixes) == 1 or "" in affixes else {}
        return splits if are_all_splits and len(affixes) == 1 else {}
    # Below the top, vehicles/train/1.png is a class.
    return splits if are_all_splits and affixes == {""} and (has_classes or is_top) else {}


def _skip_containers(split_directory: Directory) -> Directory:
    """Returns the directory with a split's content: seg_train/seg_train for seg_train."""
    content, split = split_directory, parse_split(split_directory.name)
    while (child := _get_only_child(content)) and (
        child.name.casefold() in _CONTAINER_NAMES or parse_split(child.name) == split
    ):
        content = child
    return content


def _describe_ambiguous_split(parent: Directory) -> Iterator[str]:
    """train/CLASS/ beside one other directory may be two splits, or two groups of classes."""
    if len(parent.image_subdirectories) != 2:
        return
    first, second = parent.image_subdirectories
    for train, other in ((first, second), (second, first)):
        is_train = match_split_name(train.name) == (TRAIN, "") and train.image_subdirectories
        if is_train and (other.images or _list_names(train) & _list_names(other)):
            yield (
                f"Cannot tell whether {train.path} and {other.path} are splits or classes. If they "
                f"are splits, rename {other.name} to test. If not, rename {train.name}."
            )
