"""What a manifest means, and what its mistakes are told."""

import pytest

from builds import FIXTURES, manifest
from foveate._aot import contents, documents, recording
from foveate._aot.manifest import read
from foveate._aot.variant import Variant
from foveate._cli import main
from peak_memory import tracing_memory

SMALLEST = manifest(architectures=["sm_90a"], dtype=["bf16"], head_dim=[64, 128], causal=[True])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "engine.toml"


@pytest.fixture
def variants(path):
    def of(content, *architectures):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return {
            (architecture, frozenset(text.split()))
            for table in read(path, architectures).tables
            for architecture in table.architectures
            for text in table.variants()
        }

    return of


@pytest.fixture
def complaint(path, capsys):
    def about(content, *options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with pytest.raises(SystemExit) as stop:
            main(["build", str(path), "--output-dir", str(path.parent / "out"), *options])
        assert stop.value.code == 2
        assert not (path.parent / "out").exists()
        return capsys.readouterr().err

    return about


def test_format_1_keeps_its_meaning():
    found = contents.list_kernels(read(FIXTURES / "manifest-1.toml"), jobs=1).variants
    rules = (
        "dtype=bf16 head_dim=192 value_dim=128 causal=true window=false packed=true softcap=true "
        "alibi=true sinks=true mask=true bias=true fp32_bias=true"
    )
    cache = "dtype=fp16 head_dim=128 value_dim=128 causal=false window=true packed=false paged=true"
    dynamic = "dtype=fp32 head_dim=64 value_dim=64 causal=true packed=false gradients=true"
    everywhere = {
        f"forward {rules} dropout=true weights=true unusual_scale=true",
        f"backward {rules} bias_gradient=true dropout=true unusual_scale=true",
        "merge",
    }
    assert found == {(name, text) for name in ("cpu", "sm_90a") for text in everywhere} | {
        ("cpu", "forward dtype=fp8 head_dim=64 value_dim=64 causal=true window=false packed=false"),
        ("cpu", f"dynamic_mask {dynamic}"),
        ("sm_90a", f"cache {cache} values_in_keys=true"),
        ("sm_90a", f"cache {cache} fp8_cache=true values_in_keys=true"),
    }


def test_fp8_queries_have_an_fp8_cache_without_saying_so(path):
    tables = {"dtype": ["bf16", "fp8"], "fp8_cache": [True], "head_dim": [64]}
    fixed = {key: [True] for key in ("causal", "window", "packed")}
    path.write_text(manifest(architectures=["sm_89"], modules=["cache"], **tables, **fixed))
    rest = "head_dim=64 value_dim=64 causal=true window=true packed=true"
    assert contents.list_kernels(read(path), jobs=1).variants == {
        ("sm_89", f"cache dtype=bf16 {rest} fp8_cache=true"),
        ("sm_89", f"cache dtype=fp8 {rest}"),
    }


@pytest.mark.parametrize("dim", [24, 576])
def test_q_rope_has_kernels_of_its_own(path, dim):
    def kernels(q_rope):
        keys = {"dtype": ["bf16"], "head_dim": [dim], "value_dim": [2], "q_rope": [q_rope]}
        path.write_text(manifest(architectures=["sm_89"], modules=["cache"], **keys))
        return contents.list_kernels(read(path), jobs=1).kernels

    assert kernels(True).keys() - kernels(False).keys()


def test_total_seqlens_goes_without_a_window(path):
    keys = {"dtype": ["bf16"], "head_dim": [64], "packed": [True], "total_seqlens": [True]}
    path.write_text(manifest(architectures=["sm_90a"], modules=["cache"], **keys))
    text = "cache dtype=bf16 head_dim=64 value_dim=64 causal={} window=false packed=true"
    assert contents.list_kernels(read(path), jobs=1).variants == {
        ("sm_90a", f"{text.format(causal)} total_seqlens=true") for causal in ("false", "true")
    }


def test_a_variant_s_text_is_read_with_its_types_and_written_back():
    text = "cache dtype=bf16 head_dim=64 causal=false paged=true"
    variant = Variant.parse(text)
    assert variant == ("cache", {"dtype": "bf16", "head_dim": 64, "causal": False, "paged": True})
    assert str(variant) == text
    assert Variant.parse("merge") == ("merge", {})


def test_keys_that_are_left_out(variants):
    assert variants(SMALLEST) == {
        (
            "sm_90a",
            frozenset(f"forward dtype=bf16 head_dim={dim} value_dim={dim} causal=true".split())
            | {f"window={window}", f"packed={packed}"},
        )
        for dim in (64, 128)
        for window in ("false", "true")
        for packed in ("false", "true")
    }


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + SMALLEST.encode(),
        SMALLEST.replace("\n", "\r\n"),
        SMALLEST.replace("bf16", "BF16").replace("sm_90a", "SM_90A"),
        SMALLEST.replace("bf16", "bfloat16"),
        SMALLEST.replace("bf16", "torch.bfloat16"),
        SMALLEST.replace('["bf16"]', '"bf16"').replace("[true]", "true"),
        SMALLEST.replace("[64, 128]", "[128, 64, 64]"),
        f"format = 1\n{SMALLEST}paged = [false]\n",
        f"# {'.' * 99} {'[' * 99} it's a rule\n{SMALLEST}",
        SMALLEST.ljust(documents.MOST_TOML_BYTES),
    ],
    ids=[
        "mark",
        "crlf",
        "upper",
        "long-dtype",
        "torch-dtype",
        "lone-values",
        "repeats",
        "defaults",
        "rule",
        "largest",
    ],
)
def test_other_spellings_mean_the_same(variants, content):
    assert variants(content) == variants(SMALLEST)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("H100", "sm_90a"),
        (" h200", "sm_90a"),
        ("NVIDIA H100 80GB HBM3", "sm_90a"),
        ("sm90", "sm_90a"),
        ("NVIDIA A100-SXM4-80GB", "sm_80"),
        ("A10G", "sm_86"),
        ("RTX A4000", "sm_86"),
        ("Tesla T4", "sm_75"),
        ("L40S", "sm_89"),
        ("NVIDIA GeForce RTX 4090", "sm_89"),
        ("RTX 5000 Ada Generation", "sm_89"),
        ("B200", "sm_100"),
        ("RTX5090", "sm_120"),
        ("MI250X", "gfx90a"),
        ("AMD Instinct MI300X", "gfx942"),
    ],
)
def test_a_card_stands_for_its_architecture(variants, name, architecture):
    want = variants(SMALLEST.replace("sm_90a", architecture))
    assert variants(f"{SMALLEST}architectures = 'sm_90a'".replace("sm_90a", name)) == want
    assert variants(SMALLEST, name) == want


@pytest.mark.parametrize("name", ["V100", "P100", "sm_70", "gfx1100", "RTX 5000", "H100 A100"])
def test_no_other_chip_is_taken_or_suggested(complaint, name):
    assert f'has no "{name}". The choices' in complaint(SMALLEST.replace("sm_90a", name))


@pytest.mark.parametrize("line", [*SMALLEST.splitlines()[:3], "format = 1"])
def test_a_key_below_a_table_is_told_where_it_stands(complaint, line):
    message = complaint(SMALLEST.replace(line, "") + f"\n{line}\n")
    assert f"[[variants]] table 1: {line.split()[0]}: stands in this table, but" in message


def test_the_command_line_replaces_the_architectures(variants):
    assert variants(SMALLEST, "CPU") == variants(SMALLEST.replace("sm_90a", "cpu"))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("head_dim =", "head_dims =", "table 1: head_dims: unknown key (did you mean head_dim?)"),
        ("modules", "module", "module: unknown key (did you mean modules?). The choices are form"),
        ("bf16", "int4", 'dtype: this release has no "int4". The choices are fp16, bf16, fp32'),
        ("sm_90a", "sm_61", 'architectures: this release has no "sm_61"'),
        ("forward", "sideways", '"sideways". The choices are forward, backward, cache'),
        ("64,", '"64",', 'head_dim: "64" isn\'t valid; give it whole numbers from 1 to 65536'),
        ("64,", "0,", "head_dim: 0 isn't valid"),
        ("64,", "64.0,", "head_dim: 64.0 isn't valid"),
        ("64,", "true,", "head_dim: true isn't valid"),
        ("64,", "[64],", "head_dim: [64] isn't valid"),
        ("64,", "4096,", "no kernels for `forward dtype=bf16 head_dim=4096"),
        ("[true]", "[1]", "causal: 1 isn't valid; give it true, false or both"),
        ("[true]", "[]", "causal: the list is empty"),
        ("[true]", "[True]", "not valid TOML: Invalid value (at line 8"),
        (" [true]", "\u00a0[true]", "line 8, column 9): 'causal =\\xa0[true]'"),
        ('dtype = ["bf16"]', "", "dtype: missing; give it one or more of fp16, bf16, fp32"),
        ('namespace = "mine"', "", "namespace: missing"),
        ("mine", "my-lib", 'namespace: "my-lib" isn\'t a C identifier'),
        ("mine", "9lives", "isn't a C identifier"),
        ("mine", "mine\\n", "isn't a C identifier"),
        ("mine", "m\u00efne", "isn't a C identifier"),
        ('"mine"', "7", "namespace: 7 isn't a C identifier"),
        ("mine", "class", "is reserved in C or C++"),
        ("mine", "cuda", "would hide the system's libcuda.so"),
        ("namespace", "format = 2\nnew = 1\nnamespace", "format: is 2, but this release reads fo"),
        ("namespace", "format = true\nnamespace", "format: is true"),
        ("[[variants]]", "", "dtype: stands at the top of the file; move it below a line [[var"),
        ("causal", '"\\u001b[2J\\u009b"', '"\\u001b[2J\\x9b": unknown key'),
        ("causal", "paged", "paged: has no effect without the module cache"),
        ("causal", "fp32_bias", "fp32_bias: has no effect without bias = [true]"),
        ("causal", 'modules = ["cache"]\ncausal', '"forward" is asked for, but no [[variants]]'),
        ("causal", 'architectures = ["cpu"]\ncausal', '"cpu" isn\'t among those at the top'),
        (SMALLEST[SMALLEST.index("[[") :], "", "no [[variants]] table applies"),
        (SMALLEST[SMALLEST.index("[[") :], "variants = [1]", "variants: must be tables"),
    ],
)
def test_a_mistake_is_named_with_its_file(complaint, path, old, new, expected):
    message = complaint(SMALLEST.replace(old, new))
    assert f"{path}: " in message
    assert expected in message


def test_other_encodings_are_refused(complaint):
    assert "line 1 isn't UTF-8" in complaint(SMALLEST.encode("utf-16"))
    assert "line 9 isn't UTF-8" in complaint(f"{SMALLEST}# caf\u00e9\n".encode("latin-1"))


def test_bad_options_are_refused(complaint):
    assert '--arch: this release has no "v100"' in complaint(SMALLEST, "--arch", "v100")
    assert "the CPU needs none" in complaint(SMALLEST, "--arch", "cpu", "--bundle")
    assert "no kernels for `forward dtype=bf16" in complaint(SMALLEST, "--arch", "sm_75")
    assert "--jobs is 0" in complaint(SMALLEST, "--jobs", "0")


def test_a_huge_matrix_is_refused_without_expanding_it(complaint):
    dims = list(range(1, 2001))
    text = manifest(dtype=["bf16", "fp16"], head_dim=dims, value_dim=dims, mask=[False, True])
    assert "multiply to 16000000 variants, and the limit is 1000" in complaint(text)


@pytest.mark.parametrize(
    "line",
    [
        "a" + ".a" * 20_000 + " = 1",
        "a" + ' . "#"' * 2_000 + " = 1",
        "[a" + ".a" * 2_000 + "]",
        "a = " + "[" * 100_000,
        "a = " + "{a = " * 100_000,
        r"""a = {b = "\"'\\", c = '\', d""" + ".d" * 2_000 + " = 1}",
    ],
    ids=["dotted", "quoted", "header", "arrays", "tables", "after-escapes"],
)
def test_deep_nesting_is_refused_with_its_line(complaint, line):
    assert "line 9 nests brackets or dotted keys deeper than the limit of 16" in complaint(
        SMALLEST + line
    )


def test_a_huge_file_is_refused_without_reading_it(path, capsys):
    with path.open("w") as file:
        file.truncate(2 << 30)
    with tracing_memory() as peak, pytest.raises(SystemExit):
        main(["build", str(path), "--dry-run"])
    assert f"{path}: larger than the limit of 1 MiB" in capsys.readouterr().err
    assert peak[0] < 16 << 20


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("mine", "{}"),
        ("bf16", "{}"),
        ("sm_90a", "{}"),
        ("causal", "{}"),
        ("64,", '"{}",'),
        ("64,", "0x{},"),
        ("64,", "{},"),
        ("namespace", 'format = "{}"\nnamespace'),
        ("[[variants]]", "[{0}]\n[{0}]"),
    ],
)
def test_a_long_value_is_cut_short_in_its_message(complaint, path, old, new):
    message = complaint(SMALLEST.replace(old, new.format("a" * 400_000)))
    assert f"{path}: " in message
    assert len(message) < 1000


def test_a_dry_run_lists_only_what_the_manifest_names(path, capsys, monkeypatch):
    monkeypatch.setenv("FOVEATE_NVRTC", "/nowhere")
    monkeypatch.setenv("FOVEATE_TARGET", "compute_80")
    path.write_text(SMALLEST)
    assert main(["build", str(path), "--dry-run", "-o", str(path.parent / "out")]) == 0
    *rows, total = (line.split() for line in capsys.readouterr().out.splitlines())
    assert total == [str(len(rows)), "GPU", "kernels"]
    assert {row[0] for row in rows} == {"sm_90a", "sm_90"}
    for_short_sequences = {row[1] for row in rows if row[0] == "sm_90"}
    assert for_short_sequences == {
        "foveate_combine_splits",
        "foveate_portable_forward",
        "foveate_prepare",
    }
    assert not any("gradient" in row[1] for row in rows)
    forward = [row for row in rows if row[1] == "foveate_forward"]
    assert {(row[3], row[4]) for row in forward} == {
        ("dtype=bf16", "head_dim=64"),
        ("dtype=bf16", "head_dim=128"),
    }
    assert [*path.parent.iterdir()] == [path]


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86", "sm_120", "gfx942"])
def test_other_gpus_get_only_their_own_kernels(path, architecture):
    modules = ["forward", "backward", "cache", "merge"]
    once = {"causal": [True], "window": [False], "packed": [False]}
    path.write_text(manifest(modules=modules, dtype=["fp16"], head_dim=[64], **once))
    kernels = contents.list_kernels(read(path, [architecture]), jobs=1).kernels
    assert {kernel.target for kernel in kernels} == {architecture}
    assert {Variant.parse(text).module for texts in kernels.values() for text in texts} == set(
        modules
    )


def test_a_recording_is_compact_and_covers_exactly_what_was_used(variants):
    def line(architecture, module, dim, value_dim, causal, extra=""):
        sizes = f"dtype=bf16 head_dim={dim} value_dim={value_dim}"
        return f"{architecture} {module} {sizes} causal={causal} window=false packed=false {extra}"

    lines = [
        *(line("sm_90a", m, d, d, "true") for m in ("forward", "backward") for d in (64, 128)),
        line("sm_90a", "forward", 192, 128, "true"),
        line("sm_90a", "backward", 32, 32, "false", "bias=true bias_gradient=true"),
        line("cpu", "cache", 64, 64, "true", "paged=true"),
        line("cpu", "cache", 64, 64, "false", "paged=true"),
    ]
    text = recording.manifest_for("mine", lines)
    assert text.count("[[variants]]") == 4
    assert variants(text) == {(line.split()[0], frozenset(line.split()[1:])) for line in lines}
