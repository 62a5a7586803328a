import pytest

from gpuyard.batch.lines import MOST_RUNS, Line, parse_lines
from gpuyard.model.errors import BadInput


def commands(text):
    return [line[:2] for line in parse_lines(text, "f")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "#!/bin/bash\nset -euo pipefail\nset -o nounset\na 1\n  # no\nb 2\nwait\n",
            [(4, "a 1"), (6, "b 2")],
        ),
        ("\ufeffa 1\r\nb 2\r\n", [(1, "a 1"), (2, "b 2")]),
        ("```sh\n$ a\xa01\n(env) me@box:~$ b 2\n```", [(2, "a 1"), (3, "b 2")]),
        ("a 'x\xa0y'", [(1, "a 'x\xa0y'")]),
        ("$HOME/a 1", [(1, "$HOME/a 1")]),
        ("a \\\n  --lr 1\nb", [(1, "a   --lr 1"), (3, "b")]),
        ("a \\ \n--lr 1", [(1, "a --lr 1")]),
        ("a \\\n # --wd 1 \\\n--seed 2", [(1, "a --seed 2")]),
        ("a # c \\\nb", [(1, "a # c \\"), (2, "b")]),
        ("scp x \\\nme@box:/data/$USER/x", [(1, "scp x me@box:/data/$USER/x")]),
        ("a &&\nb |\nc", [(1, "a && b | c")]),
        ("a > log 2>&1 &\nb &  # seed 2", [(1, "a > log 2>&1"), (2, "b # seed 2")]),
        ("a '&'\nb \\&\nc '#' x#y ${#z}", [(1, "a '&'"), (2, "b \\&"), (3, "c '#' x#y ${#z}")]),
        ("a \\", [(1, "a")]),
    ],
)
def test_a_file_as_people_write_it(text, expected):
    assert commands(text) == expected


@pytest.mark.parametrize(
    "line",
    [
        "cd sub && a && cd ..",
        "LR=1 a",
        "export A=1; a",
        "source run.sh 1",
        "echo CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES",
        "a --note 'x; cd y'",
        "for s in 1 2; do a $s; done",
        "cd sub || exit 1; a",
        "a || echo failed",
        "a <<< text $((1<<n)) $'it\\'s' \"it's\" # it's",
        "f() { a; }; (f)",
        """a "$(cut -d'"' -f2 f)" "$(echo "it's")" "${P:-"what's up"}" $(cut -d')' -f1 f)""",
        'a $(( (1<<5) * 2 )) "$(python -c "print(1<<3)")"; ((n = 1<<2))',
        "export SEED=1; a; unset SEED",
        "a && source eval.sh",
        "(cd sub; a; cd ..)",
        "module load cuda && a && module purge",
        "SET=" + "learning_rate=0.1," * 40 + " a",
    ],
)
def test_a_line_that_stands_alone_is_taken(line):
    assert commands(line) == [(1, line)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("CUDA_VISIBLE_DEVICES=1 a", "sets CUDA_VISIBLE_DEVICES"),
        ("cd sub", "shell of its own"),
        ("mkdir -p out && cd out", "shell of its own"),
        ("export A=1", "shell of its own"),
        ("OUT=$(date +%s)", "shell of its own"),
        ("LR=0.1 # base", "shell of its own"),
        ("seeds=(1 2)", "shell of its own"),
        ("source .venv/bin/activate", "shell of its own"),
        ("conda activate lab", "shell of its own"),
        ("cd sub || exit 1", "shell of its own"),
        ("cd sub || { echo no; exit 1; }", "shell of its own"),
        ("pushd sub > /dev/null", "shell of its own"),
        ("source env.sh", "shell of its own"),
        ("ml cuda/12.4", "shell of its own"),
        ("unset LR", "shell of its own"),
        ('OUT="$(date +"%F %T")"', "shell of its own"),
        ('ARGS+=" --fp16"', "shell of its own"),
        ("export PORT=$(a $(b) | tail -1)", "shell of its own"),
        ('eval "$(conda shell.bash hook)"', "shell of its own"),
        ("source env.sh prod", "shell of its own"),
        ("set -a; source .env; set +a", "shell of its own"),
        ('cd sub || die "no"', "shell of its own"),
        ("for s in 1 2; do", "cannot span lines"),
        ("python - <<'EOF'", "cannot span lines"),
        ('python -c "', "cannot span lines"),
        ("train() {", "cannot span lines"),
        ("case $1 in", "cannot span lines"),
        ("a\0b", "not UTF-8"),
        ("a " * 40_000, "over the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_line_that_could_not_work_is_refused_by_its_number(line, words):
    with pytest.raises(BadInput, match=f"line 2: .*{words}"):
        commands(f"a\n{line}\nb")


@pytest.mark.parametrize(("text", "words"), [("# a\n", "no commands"), (None, "over the limit")])
def test_too_few_or_too_many_commands_are_refused(text, words):
    with pytest.raises(BadInput, match=words):
        commands(text or "a\n" * (MOST_RUNS + 1))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("a 2>&1 | grep x | tee log", True),
        ("a|tee", True),
        ("a |& /usr/bin/tee log", True),
        ("a '| tee x' | grep y", False),
        ("a | head -1 | tee log", False),
        ("yes | a | tee log", False),
        ("a $(ls $(pwd) | head -1) <(b | head) | tee log", True),
        ("a --amp yes | tee log", True),
    ],
)
def test_a_tee_hides_no_failure_and_makes_none(command, expected):
    assert Line(1, command).wants_pipefail == expected


def test_each_wait_begins_a_stage():
    text = 'a &\nb &\nwait # both\nc &\nwait "$!"\nd & wait\nwaiter\nwait || exit 1\ne\nwait; f'
    assert [line.stage for line in parse_lines(text, "f")] == [0, 0, 1, 2, 2, 3, 4]
