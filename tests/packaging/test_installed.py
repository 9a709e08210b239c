"""What `make install` and `make deb` hand over, used as a stranger would use it."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from real_models import GREEDY

from synthetic.media import picture, write_png

ROOT = Path(__file__).parents[2]
CASES = {case["prompt"][:7]: case for case in json.loads(GREEDY.read_text())}
FRANCE, PRIME = CASES["What is"], CASES["def is_"]
STRICT = "-std=c11 -Wall -Wextra -Wpedantic -Werror"
MACOS = sys.platform == "darwin"
SHARED = "libquern.0.dylib" if MACOS else "libquern.so.0"


def library_folder(prefix):
    return next(prefix.glob(f"lib*/**/{SHARED}")).parent


# ---- The libraries -------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("file", "table"), [(SHARED, "-g" if MACOS else "-D"), ("libquern.a", "-g")]
)
def test_a_library_exports_the_functions_of_the_header_and_nothing_else(shell, prefix, file, table):
    header = (prefix / "include" / "quern.h").read_text()
    declared = set(re.findall(r"^QUERN_API [^(]*?(quern_\w+)\(", header, re.M))
    lines = shell("nm", table, "--defined-only", library_folder(prefix) / file).splitlines()
    exported = {line.split()[2] for line in lines if " " in line}
    assert exported == {"_" * MACOS + name for name in declared}


@pytest.fixture(scope="module")
def examples(shell, prefix, tmp_path_factory):
    """The installed examples, built with the installed CMake package."""
    folder = tmp_path_factory.mktemp("examples")
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={STRICT}", "-GNinja"]
    shell("cmake", "-S", prefix / "share/doc/quern/examples", "-B", folder, *options)
    shell("cmake", "--build", folder)
    return folder


@pytest.mark.parametrize("static", [False, True], ids=["shared", "static"])
def test_generate_builds_with_pkg_config(shell, prefix, smollm2, tmp_path, static):
    libraries = library_folder(prefix)
    query = ["pkg-config", "--cflags", "--libs", *["--static"] * static, "quern"]
    flags = shell(*query, PKG_CONFIG_PATH=libraries / "pkgconfig")
    flags = flags.replace("-lquern", str(libraries / "libquern.a")) if static else flags
    program = tmp_path / "generate"
    shell("cc", *STRICT.split(), ROOT / "examples" / "generate.c", *flags.split(), "-o", program)
    assert (SHARED.encode() in program.read_bytes()) != static
    search = {"DYLD_LIBRARY_PATH" if MACOS else "LD_LIBRARY_PATH": libraries}
    text = shell(program, smollm2, PRIME["prompt"], **search).rstrip("\n")
    assert len(text) > 30
    assert PRIME["text"].startswith(text)


def test_a_project_that_asks_cmake_for_the_first_release_finds_this_one(shell, prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(old C)\n"
        'find_package(quern 0.1 REQUIRED)\nmessage(STATUS "Found ${quern_VERSION}")\n'
    )
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-GNinja"]
    assert "Found 1." in shell("cmake", "-S", tmp_path, "-B", tmp_path / "build", *options)


def test_the_header_is_also_cxx(shell, prefix):
    shell("c++", "-Wall", "-Werror", "-fsyntax-only", "-xc++", prefix / "include" / "quern.h")


def test_the_example_of_many_sessions(shell, examples, smollm2):
    answers = shell(examples / "sessions", smollm2)
    assert f"France: {FRANCE['text']}\n" in answers
    assert re.search(r"Japan: .*Tokyo.*\n(.*\n)*Italy: .*Rome", answers)


def test_the_example_of_tools(shell, examples, smollm2_with_tools):
    call, answer = shell(examples / "tools", smollm2_with_tools).split("\n", 1)
    assert call in {
        'temperature({ "city": "Oslo" }) = 4 degrees',
        'temperature({ "city": "Cairo" }) = 31 degrees',
    }
    assert answer.strip()


def test_the_example_of_an_image_answers_as_the_program(shell, quern, examples, tower_model):
    def compare(size):
        image = write_png(examples / "picture.png", picture(*size))
        options = ["--image", image, "--temperature", 0, "--max-tokens", 100]
        answer = shell(examples / "image", tower_model, image)
        assert answer == quern("run", tower_model, *options, "Describe this image.").stdout
        return answer

    assert compare((60, 60)) != compare((90, 50))


# ---- The manual page and the completions ---------------------------------------------------------


@pytest.fixture(scope="module")
def options(quern):
    """The options of each command, as its help lists them."""
    commands = re.findall(r"^  ([a-z]+) ", quern("--help").stdout, re.M)
    found = {
        name: re.findall(r"^  (-\S+)", quern(name, "--help").stdout, re.M) for name in commands
    }
    table = (ROOT / "apps" / "cli" / "options.c").read_text()
    assert {*sum(found.values(), [])} == {*re.findall(r'^    \{OPT[^"]*"(-[^"]+)"', table, re.M)}
    return found


def test_the_manual_page_describes_every_option(prefix, options):
    page = (prefix / "share/man/man1/quern.1").read_text().replace("\\-", "-")
    sections = {part.split()[0]: part for part in page.split("\n.SS quern ")[1:]}
    entry = r"^\.TP\n\\fB(-\S+)\\fR.*\n\\&\S"
    assert {name: re.findall(entry, part, re.M) for name, part in sections.items()} == options
    assert "\\fB--bits\\fR \\fI4|8\\fR\n\\&quantise float weights while loading\n" in page


BASH = r"""
source "$1"; shift
for COMP_LINE; do
    COMP_POINT=${#COMP_LINE}
    read -ra COMP_WORDS <<<"${COMP_LINE//:/ : }."
    COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
    _quern quern "${COMP_WORDS[-1]%.}" "${COMP_WORDS[-2]}"
    echo "${COMPREPLY[@]}"
done"""
FISH = r"""
source $argv[1]
for line in $argv[2..]
    echo '' (complete -C $line | string replace -r '\t.*' '')
end"""
# Zsh completes only in its line editor, so one is run on a terminal, with compadd made to report.
ZSH = r"""
cat >setup <<'END'
fpath=(${script:h} $fpath); autoload compinit; compinit -uD
compadd() {
    if [[ ${@[1,(i)(-|--)]} != *-[ADO]\ * ]]; then
        local -a found; builtin compadd -O found "$@"; print -rn -- " $found" >>$report
    fi
    builtin compadd "$@"
}
try() { zle complete-word; print >>$report; BUFFER= }
unsetopt auto_list auto_menu; zle -N try; bindkey '^T' try; print READY$?
END
export script=$1 report=$PWD/report; shift
zmodload zsh/zpty; zpty editor zsh -f
zpty -w editor 'source ./setup'; zpty -r editor seen '*READY0*'
for line; do zpty -wn editor "$line"$'\C-T'; done
zpty -w editor 'print DONE$((1+1))'; zpty -r editor seen '*DONE2*'; zpty -d editor
cat $report"""
SHELLS = {
    "bash": (["bash", "-c", BASH, "bash"], "share/bash-completion/completions/quern.bash"),
    "fish": (["fish", "--no-config", "-c", FISH], "share/fish/vendor_completions.d/quern.fish"),
    "zsh": (["zsh", "-f", "-c", ZSH, "zsh"], "share/zsh/site-functions/_quern"),
}


@pytest.mark.parametrize("name", SHELLS)
def test_a_shell_completes_commands_options_and_values(shell, prefix, options, tmp_path, name):
    (tmp_path / "model.gguf").touch()
    expected = {f"quern {command} -": {*names, "--help"} for command, names in options.items()}
    expected |= {
        "quern p": {"path", "perplexity", "ps", "pull"},
        "quern run --bits ": {"4", "8"},
        "quern run --device re": {"reference"},
        "quern run mo": {"model.gguf"},
        "quern run x --chat-template mo": {"model.gguf"},
        "quern run x --seed mo": set(),
        # Bash replaces only what follows the colon.
        "quern pull gemma4:e": {"e2b", "e4b"} if name == "bash" else {"gemma4:e2b", "gemma4:e4b"},
    }
    command, script = SHELLS[name]
    lines = shell(*command, prefix / script, *expected, cwd=tmp_path, HOME=tmp_path, TERM="xterm")
    offered = [{word.rstrip("=") for word in line.split()} for line in lines.splitlines()]
    assert dict(zip(expected, offered, strict=True)) == expected


# ---- The service ---------------------------------------------------------------------------------


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_finds_no_fault_in_the_unit(shell, prefix, tmp_path):
    unit = (prefix / "lib/systemd/system/quern@.service").read_text()
    (tmp_path / "quern@.service").write_text(
        unit.replace("=quern serve", f"={prefix}/bin/quern serve")
    )
    command = "systemd-analyze verify --man=no ./quern@8080.service 2>&1"
    assert "quern" not in shell("sh", "-c", command, cwd=tmp_path)


# ---- The Debian package --------------------------------------------------------------------------


@pytest.fixture(scope="module")
def deb(shell, build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    shell("cpack", "--config", build_dir / "CPackConfig.cmake", "-B", folder)
    return next(folder.glob("quern_*.deb"))


@pytest.mark.linux("it needs dpkg")
def test_the_package_holds_it_all_and_its_program_answers(shell, deb, prefix, smollm2, tmp_path):
    def files(top):
        return {str(path.relative_to(top)) for path in top.rglob("*") if not path.is_dir()}

    shell("dpkg-deb", "--extract", deb, tmp_path)
    expected = {name.replace("site-functions", "vendor-completions") for name in files(prefix)}
    assert files(tmp_path / "usr") == expected
    answer = shell(tmp_path / "usr/bin/quern", "run", smollm2, FRANCE["prompt"], "--temperature", 0)
    assert answer.strip() == FRANCE["text"]


@pytest.mark.linux("it needs dpkg")
def test_the_package_asks_for_each_library_that_is_opened_at_run_time(shell, deb):
    fields = shell("dpkg-deb", "--field", deb, "Depends", "Recommends")
    sources = [path for top in ("src", "apps") for path in (ROOT / top).rglob("*.[ch]")]
    opening = r'library_load\("(\w+)"'
    opened = {name for path in sources for name in re.findall(opening, path.read_text())}
    assert opened >= {"curl", "jpeg", "png16"}
    assert {name for name in opened - {"MoltenVK"} if f" lib{name}" not in fields} == set()
