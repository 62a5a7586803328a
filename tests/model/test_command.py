import pytest

from gpuyard.host.processes import shown_command
from gpuyard.model.command import job_name, process_name, without_secrets


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/opt/bin/python /srv/train.py --api-key sesame", "python train.py"),
        ("python -u train.py sesame", "python train.py"),
        ("python3 -m vllm.entrypoints.api --api-key sesame", "python3 -m vllm.entrypoints.api"),
        ("vllm serve --api-key sesame", "vllm serve"),
        ("uv run train.py", "uv run train.py"),
        ("server --api-key sesame", "server"),
        ("env TOKEN=open/sesame python", "env"),
        ("curl https://me:sesame@example.org/sesame", "curl"),
        ("TOKEN=sesame", "TOKEN"),
    ],
)
def test_a_name_has_no_argument_that_could_be_a_secret(command, name):
    assert (job_name(command), job_name(name)) == (name, name)
    assert "sesame" not in process_name(command)


@pytest.mark.parametrize(
    ("argv", "shown"),
    [
        (["a", "--api-key", "sesame", "b"], ["a", "--api-key", "***", "b"]),
        (["a", "--hf_token=sesame"], ["a", "--hf_token=***"]),
        (["a", '{"api_key": "sesame", "n": 1}'], ["a", '{"api_key": "***", "n": 1}']),
        (["env", "DB_PASSWORD=sesame"], ["env", "DB_PASSWORD=***"]),
        (["a", "redis://me:sesame@host/0"], ["a", "redis://***@host/0"]),
        (["sh", "-c", "a --token 'open sesame' -v"], ["sh", "-c", "a --token *** -v"]),
        (["a", "-H", "Authorization: Bearer sesame"], ["a", "-H", "Authorization: Bearer ***"]),
        (["a", "--max-tokens", "9", "--tokenizer=t", "--monkey", "1", "--auth", "--fast"], None),
    ],
)
def test_values_that_are_named_as_secrets_are_hidden_and_no_others(argv, shown):
    assert without_secrets(argv) == without_secrets(shown or argv) == tuple(shown or argv)


def test_a_login_is_hidden_before_a_long_command_is_cut():
    assert shown_command("a\0redis://me:sesame@host\0", 18) == "a redis://***@host"
