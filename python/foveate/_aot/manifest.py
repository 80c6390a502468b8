"""Reads and checks a manifest. docs/ahead-of-time.md describes the format."""

import dataclasses
import difflib
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from foveate._aot import documents, namespaces, spellings
from foveate._aot.documents import shown
from foveate._aot.errors import ManifestError
from foveate._aot.tool import Key, release
from foveate._aot.variant import Value, Variant

FORMAT = 1
MOST_VARIANTS = 1000
MERGE = "merge"  # the one module without variants
BLOCK_MASK = "block_mask"  # whose variants have a graph, and nothing else

_LARGEST_DIM = 65536
_DTYPES = ("fp16", "bf16", "fp32", "fp8")
_TOP_KEYS = ("format", "namespace", "architectures", "modules", "variants")

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Table:
    """One [[variants]] table."""

    place: str
    architectures: tuple[str, ...]
    modules: tuple[str, ...]
    values: Mapping[str, tuple[Value, ...]]

    def variants(self) -> Iterator[str]:
        """The text of each combination with each module."""
        for module in self.modules:
            keys = [key for key in release().keys.values() if module in key.modules]
            lists = {key.name: (False, True) for key in keys if key.kind == "either"}
            listed = {key.name: self.values[key.name] for key in keys if key.name in self.values}
            matrix = lists | listed
            for combination in itertools.product(*matrix.values()):
                yield _text(module, dict(zip(matrix, combination, strict=True)))


@dataclasses.dataclass(frozen=True)
class Manifest:
    namespace: str
    architectures: tuple[str, ...]
    tables: tuple[Table, ...]


def read(path: Path, architectures: Sequence[str] = ()) -> Manifest:
    """`architectures`, from the command line, replace the manifest's own."""
    top = _Section(str(path), documents.read_toml(path))
    number = top.given.get("format", FORMAT)
    if type(number) is not int or number != FORMAT:
        upgrade = ". Upgrade Foveate" if type(number) is int and number > FORMAT else ""
        top.fail("format", f"is {shown(number)}, but this release reads format {FORMAT}{upgrade}")
    sections = _variant_sections(top)
    _check_places(top, sections)
    top.allow_only(_TOP_KEYS)

    namespace = _namespace(top)
    listed = top.architectures()
    chosen = listed
    if architectures:
        option = _Section("the command line", {"--arch": list(architectures)})
        chosen = option.architectures("--arch")
    modules = top.names("modules", release().modules)

    tables = [_table(section, listed, chosen, modules) for section in sections]
    _check_size(top, tables)
    if MERGE in modules:
        tables.append(Table(top.place, chosen, (MERGE,), {}))
    for key, names in (("modules", modules), ("architectures", chosen)):
        for name in names:
            if not any(name in getattr(table, key) for table in tables):
                top.fail(key, f'"{name}" is asked for, but no [[variants]] table applies to it')
    return Manifest(namespace, chosen, tuple(tables))


def from_listing(place: str, listing: object) -> Manifest:
    """The manifest of exactly the variants that a record or a bundle lists."""
    if not isinstance(listing, dict):
        raise ManifestError(f"{place} lists {shown(listing)}; expected a JSON object")
    top = _Section(place, listing)
    namespace = _namespace(top)
    architectures = top.architectures()
    variants = top.given.get("variants")
    if not isinstance(variants, dict) or variants.keys() != set(architectures):
        top.fail("variants", f"must have a list for each of {', '.join(architectures)}")
    lists = _Section(f"{place}: variants", variants)
    tables = []
    for architecture in architectures:
        for text in lists.items(architecture, "the text of each variant", str):
            module, values = Variant.parse(text)
            section = _Section(lists.place, {"modules": module, **values})
            tables.append(_table(section, architectures, (architecture,), ()))
    return Manifest(namespace, architectures, tuple(tables))


@dataclasses.dataclass(frozen=True)
class _Section:
    """A TOML table, and where it is."""

    place: str
    given: Mapping[str, Any]

    def fail(self, key: str, problem: str) -> NoReturn:
        raise ManifestError(f"{self.place}: {key}: {problem}")

    def allow_only(self, keys: Collection[str]) -> None:
        for key in self.given:
            if key not in keys:
                plain = re.fullmatch(r"[\w-]{1,64}", key)
                self.fail(key if plain else shown(key), f"unknown key{_choices(key, keys)}")

    def required(self, key: str, hint: str) -> Any:
        if key not in self.given:
            self.fail(key, f"missing; give it {hint}")
        return self.given[key]

    def items(self, key: str, hint: str, convert: Callable[[Any], _Item]) -> tuple[_Item, ...]:
        """A list, or a lone value in its place, without repeats."""
        given = self.required(key, hint)
        if given == []:
            self.fail(key, f"the list is empty; give it {hint}")
        return tuple(dict.fromkeys(map(convert, given if isinstance(given, list) else [given])))

    def architectures(self, key: str = "architectures") -> tuple[str, ...]:
        return self.names(key, release().architectures, spellings.architecture)

    def names(
        self, key: str, choices: Collection[str], respell: Callable[[str], str] = str
    ) -> tuple[str, ...]:
        def convert(given: object) -> str:
            name = respell(given.strip().lower()) if isinstance(given, str) else ""
            if name not in choices:
                self.fail(key, f"this release has no {shown(given)}{_choices(name, choices)}")
            return name

        return self.items(key, f"one or more of {', '.join(choices)}", convert)

    def graph(self, key: str, given: object) -> str:
        """The library checks what it says. Without white space, it is one word of a variant."""
        text = "".join(given.split()) if isinstance(given, str) else ""
        if not re.fullmatch(r"[a-z][a-z0-9_.,;()]*", text):
            self.fail(key, f"{shown(given)} isn't the text of an expression graph")
        return text

    def values(self, key: Key) -> tuple[Value, ...]:
        if key.kind == "dtype":
            return self.names(key.name, _DTYPES, spellings.dtype)
        if key.kind == "graph":
            return self.items(key.name, "the text of each graph", partial(self.graph, key.name))
        sized = key.kind == "size"
        hint = f"whole numbers from 1 to {_LARGEST_DIM}" if sized else "true, false or both"

        def convert(given: Any) -> Value:
            if type(given) is not (int if sized else bool) or (
                sized and not 1 <= given <= _LARGEST_DIM
            ):
                self.fail(key.name, f"{shown(given)} isn't valid; give it {hint}, without quotes")
            return given

        return self.items(key.name, hint, convert)


def _namespace(top: _Section) -> str:
    namespace: str = top.required("namespace", 'a C identifier, as in namespace = "mine"')
    if flaw := namespaces.flaw_in(namespace):
        top.fail("namespace", f"{shown(namespace)} {flaw}")
    return namespace


def _variant_sections(top: _Section) -> list[_Section]:
    given = top.given.get("variants", [])
    if isinstance(given, dict):
        given = [given]
    if not isinstance(given, list) or not all(isinstance(table, dict) for table in given):
        top.fail("variants", "must be tables, each under a line [[variants]]")
    return [
        _Section(f"{top.place}: [[variants]] table {number}", table)
        for number, table in enumerate(given, 1)
    ]


def _check_places(top: _Section, sections: Sequence[_Section]) -> None:
    """In TOML, a key belongs to the last header above it, whatever blank lines lie between."""
    for key in release().keys:
        if key in top.given:
            top.fail(key, "stands at the top of the file; move it below a line [[variants]]")
    for section in sections:
        for key in _TOP_KEYS[:-1]:
            in_both = key in ("architectures", "modules") and key in top.given
            if key in section.given and not in_both:
                section.fail(
                    key,
                    "stands in this table, but is needed at the top of the file, above the first "
                    "line [[variants]]",
                )


def _table(
    section: _Section, listed: tuple[str, ...], chosen: tuple[str, ...], modules: tuple[str, ...]
) -> Table:
    keys = release().keys
    section.allow_only([*keys, "modules", "architectures"])
    if "modules" in section.given:
        modules = section.names("modules", release().modules)
    if "architectures" in section.given:
        own = section.architectures()
        for name in own:
            if name not in listed:
                section.fail("architectures", f'"{name}" isn\'t among those at the top of the file')
        chosen = tuple(name for name in chosen if name in own)

    required = [] if set(modules) <= {MERGE, BLOCK_MASK} and modules else ["dtype", "head_dim"]
    if set(modules) - {MERGE} == {BLOCK_MASK}:
        required = ["graph"]
    elif "graph" not in section.given:  # This table is for the other modules.
        modules = tuple(name for name in modules if name != BLOCK_MASK)
    values = {
        name: section.values(key)
        for name, key in keys.items()
        if name in section.given or name in required
    }
    for name, listed_values in values.items():
        key = keys[name]
        if key.kind == "flag" and True not in listed_values:
            continue
        if key.modules.isdisjoint(modules):
            section.fail(
                name, f"has no effect without the module {' or '.join(sorted(key.modules))}"
            )
        if key.needs and True not in values.get(key.needs, ()):
            section.fail(name, f"has no effect without {key.needs} = [true]")
    for name, key in keys.items():
        needed = True in values.get(key.needs, ()) and not key.modules.isdisjoint(modules)
        if key.kind == "size" and needed and name not in values:
            section.fail(name, f"missing; {key.needs} = [true] needs it")
    return Table(section.place, chosen, modules, values)


def _check_size(top: _Section, tables: Sequence[Table]) -> None:
    size = sum(math.prod(map(len, table.values.values())) for table in tables)
    if size > MOST_VARIANTS:
        top.fail(
            "variants",
            f"the lists multiply to {size} variants, and the limit is {MOST_VARIANTS}. Shorten "
            "them, or use several tables that list only the combinations you need",
        )


def _text(module: str, values: dict[str, Value]) -> str:
    if module in release().keys["value_dim"].modules:
        values.setdefault("value_dim", values["head_dim"])
    for key in release().keys.values():
        if key.needs and not values.get(key.needs):
            values.pop(key.name, None)
    if values.get("dtype") == "fp32":  # where every bias is in the inputs' dtype
        values.pop("fp32_bias", None)
    if values.get("dtype") == "fp8":  # and so is every cache here
        values.pop("fp8_cache", None)
    if values.get("scaled_rows"):  # which say all there is to say about a row
        for name in ("fp8_cache", "fnuz", "values_in_keys"):
            values.pop(name, None)
    if values.get("total_seqlens"):  # which takes none, though by default a table lists both
        values["window"] = False
    if values.get("graph") and "packed" in values:  # likewise
        values["packed"] = False
    return str(Variant(module, {name: values[name] for name in release().keys if name in values}))


def _choices(given: str, choices: Collection[str]) -> str:
    # Among architectures and dtypes, a near name is another chip or precision, and no typo.
    words = [name for name in choices if name not in (*release().architectures, *_DTYPES)]
    near = difflib.get_close_matches(documents.clipped(given).lower(), words, n=1)
    guess = f" (did you mean {near[0]}?)" if near else ""
    return f"{guess}. The choices are {', '.join(choices)}"
