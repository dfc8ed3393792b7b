"""A value stays data wherever it stands in a script. Real bash is the judge."""

import json
import os
import subprocess

import pytest

VALUES = [
    *("two  words", "it's", 'say "hi"', "$(touch ran)", "`touch ran`", "'; touch ran; '", '"; touch ran; "', "$HOME"),
    *("a\ntouch ran", "a\nEOF\ntouch ran", "*", "back\\slash\\", "-n", "", "{v}", "é", "a[$(touch ran)]", "~", "a&b"),
]


def flow(values, **fields):
    return json.dumps({"tasks": {"a": {**fields, "for_each": {"v": values}}}}, ensure_ascii=False)


def bash(script, *args):
    done = subprocess.run(["bash", "-c", script, "bash", *args], capture_output=True, text=True, input="")
    assert (done.returncode, done.stderr) == (0, "") and not os.path.exists("ran")
    return done.stdout


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("printf '[%s]' {v}", "[@]"),
        ("printf '[%s]' a{v}b{v}", "[a@b@]"),
        ("printf '[%s]' \"it's {v}\"", "[it's @]"),
        ("printf '[%s]' 'a \"{v}\" $b'", '[a "@" $b]'),
        ("printf '[%s]' $'\\'{v}\\t'", "['@\t]"),
        ("printf '[%s]' \"$(printf '%s.' {v})\"", "[@.]"),
        ("printf '[%s]' \"$(printf '%s.' '{v}')\"", "[@.]"),
        ("printf '[%s]' \"`printf '%s.' {v}`\"", "[@.]"),
        ("printf '[%s]' \"${unset:-{v}}\" ${unset:-{v}}", "[@][@]"),
        ("x={v}; printf '[%s]' \"$x\" $#", "[@][0]"),
        ("# it's {v}\nprintf '[%s]' {v} # {v}", "[@]"),
        ("f() { printf '[%s]' {v} \"$1\"; }; f own", "[@][own]"),
        ("printf '[%s]' \"$(case a in a) printf '%s.' {v};; esac)\"", "[@.]"),
        ("[[ {v} == {v} ]] && cat <<< {v}", "@\n"),
        ("cat <<EOF\nit's {v} $((1 + 1))\nEOF\nprintf '[%s]' {v}", "it's @ 2\n[@]"),
        ("cat <<'EOF'\n{v} ${T} `x` \\\nEOF\nprintf '[%s]' {v}", "@ ${T} `x` \\\n[@]"),
        ("cat <<-A; cat <<'B'\n\t{v}\n\tA\n$ {v}\nB", "@\n$ @\n"),
        ("printf '[%s]' $((1 << 2)) {v} | awk '{print}' ORS='\\n'", "[4][@]\n"),
        ("echo : | sh; printf '[%s]' {v} sh | cat", "[@][sh]"),
        ('sh -c \'printf "[%s]" "$1"\' sh {v}', "[@]"),
    ],
)
def test_a_value_in_a_script_stays_data(calls, script, output):
    for value, call in zip(VALUES, calls(flow(VALUES, shell=script)), strict=True):
        assert bash(call.spec.shell, *call.args) == output.replace("@", value)


def test_a_value_in_setup_stays_data_and_args_are_still_the_scripts_own(calls):
    found = calls(
        flow(VALUES, setup=["x={v}", 'printf "[%s]" "$x"'], shell='printf "[%s]" {v} "$@"', args=["{v}", "b"])
    )
    for value, call in zip(VALUES, found, strict=True):
        assert bash("\n".join(call.spec.setup)) == f"[{value}]"
        assert bash(call.spec.shell, *call.args) == f"[{value}][{value}][b]"


@pytest.mark.parametrize(
    "script",
    [
        "echo $(({v} + 0))",
        "((x = {v})); echo $x",
        "[[ {v} -gt 1 ]] && echo 7",
        "a=([7]=7); echo ${a[{v}]}",
        "eval echo {v}",
        "if true; then eval 'echo {v}'; fi",
        "command eval echo {v}",
        "X=1 eval echo {v}",
        "case a in a) eval echo {v};; esac",
        "bash -c 'echo {v}'",
        "bash -o pipefail -c 'echo {v}'",
        'env sh -ec "echo {v}"',
        "bash <<EOF\necho {v}\nEOF",
        "cat <<EOF | sh\necho {v}\nEOF",
        "bash <<< 'echo {v}'",
        "echo echo {v} | sh",
        "bash -c \\\n  'echo {v}'",
        "bash -c -e 'echo {v}'",
        "bash -c -- 'echo {v}'",
        "bash -s a <<EOF\necho {v}\nEOF",
        "\"$BASH\" -c 'echo {v}'",
    ],
)
def test_where_bash_would_evaluate_a_value_only_a_plain_one_is_taken(calls, refusal, script):
    [call] = calls(flow(["7"], shell=script))
    assert bash(call.spec.shell, *call.args) == "7\n"
    assert "{v} is 'a[$(touch ran)]', and it stands" in refusal(flow(["7", "a[$(touch ran)]"], shell=script))


@pytest.mark.parametrize("command", ["bash -c 'echo {v}'", "env /bin/sh -ec 'echo {v}'", ["sh", "-c", "echo {v}"]])
def test_a_command_that_starts_a_shell_takes_only_plain_values_in_its_script(argvs, refusal, command):
    assert argvs(flow(["1.5"], command=command))[0][-1] == "echo 1.5"
    assert "would run it as code" in refusal(flow(["$(touch ran)"], command=command))


@pytest.mark.parametrize("kind", ["command", "shell"])
@pytest.mark.parametrize("line", ["ssh n01 echo {v}", "timeout 5 /usr/bin/ssh n01 echo {v}"])
def test_ssh_takes_only_plain_values(refusal, kind, line):
    assert "would run it as code" in refusal(flow(["$(touch ran)"], **{kind: line}))


@pytest.mark.parametrize(
    "start", ['LANG="C" ', "LANG='C' /usr/bin/", 'timeout "5" ', '"$HOME"/bin/', r"A=\" ", r"A=$'\'' ", """A="'" """]
)
def test_so_does_ssh_behind_quotes(refusal, start):
    assert "would run it as code" in refusal(flow(["$(touch ran)"], shell=start + "ssh n01 echo {v}"))


@pytest.mark.parametrize("line", ['echo "use ssh " {v}', 'echo "use ssh {v}"', "echo 'a' 'use ssh {v}'"])
def test_ssh_in_quotes_is_only_text(calls, line):
    assert len(calls(flow(["$(touch ran)"], shell=line))) == 1


def test_several_values_are_a_word_each(calls, refusal):
    text = (
        "tasks:\n  md: {command: ls, workdir: '/{v}', for_each: {v: [a b, '*']}}\n  then:\n    after: md\n    shell: "
    )
    [call] = calls(text + "printf '[%s]' {md.workdir}/log end")
    assert bash(call.spec.shell, *call.args) == "[/a b/log][/*/log][end]"
    assert "stands for several values" in refusal(text + 'ls "{md.workdir}"')
