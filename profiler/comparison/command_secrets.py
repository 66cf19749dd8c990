"""Keep the tokens and passwords of a shell command out of all that is shown, since reports go into pull requests."""

import re

from profiler.urls import without_secrets

_HIDDEN = "***"
# A name's last word says what it holds. So HF_TOKEN and --api-key are secret, and --tokenizer and --max-tokens are not.
_SECRET_NAME = (
    r"(?:[\w.-]*(?:token|secret|password|passwd|passphrase|credentials?|apikey|connection.string)"
    r"|(?:[\w.-]*[_.-])?(?:key|key.id|pass|pwd|pw|pat|auth|authorization|dsn|webhook|webhook.url|cookie))"
)
_VALUE = r"""("(?:[^"\\]|\\.)*"|'[^']*'|(?:\\.|[^\s"'\\;&|])+)"""
_SECRETS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![\w.-]){_SECRET_NAME}={_VALUE}",
        # A flag, or a key such as WANDB.API_KEY in a list of keys and values.
        rf"(?<!\S)(?:--?|(?=[a-z]\w*[._])){_SECRET_NAME}\s+(?!-){_VALUE}",
        rf"""(?<![\w.-]){_SECRET_NAME}\\?["']?\s*:\s*(?:bearer\s+|basic\s+|token\s+)?{_VALUE}""",
        rf"\b(?:wandb\s+login|bearer)\s+(?!-){_VALUE}",
        # These are known by their form: those of Hugging Face, GitHub, GitLab, OpenAI, Slack, W&B and AWS.
        r"\b((?:hf|gh[pousr]|github_pat|glpat|sk|xox[abprs]|wandb_v1)[_-](?=[\w-]*[a-z0-9]{16})[\w-]+|AKIA\w{16})",
        r"://[^/\s:@]*:([^\s@]+)@",
    )
]
_MIN_LENGTH_ANYWHERE = 6


def hide_secrets(text: str, command: str) -> str:
    """`text` is the command itself, or something that it has printed, which may repeat its arguments."""
    values = {found[1].strip("\"'") for pattern in _SECRETS for found in pattern.finditer(command)}
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _MIN_LENGTH_ANYWHERE and not value.startswith("$"):
            text = text.replace(value, _HIDDEN)
    for pattern in _SECRETS:
        text = pattern.sub(_hide_value, text)
    return without_secrets(text)


def _hide_value(found: re.Match[str]) -> str:
    if re.fullmatch(r"\"?\$\{?\w+\}?\"?", found[1]):
        return found[0]  # It only names a variable.
    return found[0][: found.start(1) - found.start()] + _HIDDEN + found[0][found.end(1) - found.start() :]
