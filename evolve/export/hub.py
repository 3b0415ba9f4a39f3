"""Lays an export out for Hugging Face's `kernels`, and uploads it."""

import json
import logging
import re
from importlib import util

from evolve.core.errors import UsageError
from evolve.core.source import digest
from evolve.export import module
from evolve.export.exported_kernel import ExportedKernel
from evolve.export.provenance import provenance

_VERSION = 1
_CARD = """\
---
library_name: kernels
tags: [kernels, evolve]
---

# {name}

A kernel made by evolution. {usage}

```python
from kernels import get_kernel

kernel = get_kernel("{repository}", version={version}, trust_remote_code=True)
```

{facts}

`tests` checks it as the judge did, and `benchmarks` times it.
"""
_ADVICE = {  # by HTTP status
    401: ", because the Hub wants a valid token, from HF_TOKEN or `hf auth login`",
    403: (
        ", because this account may not write that kernel repository. The Hub grants access to kernel "
        "repositories on request; if you have it, check the owner's name and that the token may write"
    ),
}
_log = logging.getLogger("evolve")


def layout(kernel: ExportedKernel, repository: str | None) -> dict[str, str]:
    """Return the text of each file of the repository, by path."""
    name, device, code = kernel.name.replace("_", "-"), kernel.history.bench.device, module.module(kernel)
    variant = f"build/torch-{device}"
    metadata = {
        "name": name,
        "id": f"_{kernel.name}_{device}_{digest(code)}",  # a second module with the same id would not load
        "version": _VERSION,
        "license": "other",
        "python-depends": [],
        "backend": {"type": device},
    }
    card = _CARD.format(
        name=name,
        usage=" ".join(module.usage(kernel)),
        repository=repository or f"OWNER/{name}",
        version=_VERSION,
        facts="\n".join(f"    {line}" for line in provenance(kernel)),  # a block of code holds no markup
    )
    return {
        "README.md": card,
        f"{variant}/__init__.py": code,
        f"{variant}/metadata.json": json.dumps(metadata, indent=2) + "\n",
        f"tests/test_{kernel.name}.py": module.test(kernel, f"../{variant}/__init__.py"),
        f"benchmarks/bench_{kernel.name}.py": module.benchmark(kernel, f"../{variant}/__init__.py"),
    }


def require_upload(repository: str) -> None:
    """Raise a `UsageError` unless the repository's name is valid and huggingface_hub is installed."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise UsageError(f"--upload takes a repository as OWNER/NAME, not '{repository}'")
    if not util.find_spec("huggingface_hub"):
        raise UsageError("uploading needs huggingface_hub; install evolve with its `kernels` extra")


def upload(files: dict[str, str], repository: str, message: str) -> None:
    """Commit the files to the main branch for people, and to the version's branch for `get_kernel`."""
    from huggingface_hub import CommitOperationAdd, HfApi

    hub = HfApi()
    try:
        url = hub.create_repo(repository, repo_type="kernel", private=True, exist_ok=True)
        hub.create_branch(repository, repo_type="kernel", branch=f"v{_VERSION}", exist_ok=True)
        for branch in ("main", f"v{_VERSION}"):
            additions = [CommitOperationAdd(path, text.encode()) for path, text in files.items()]
            hub.create_commit(
                repository, additions, commit_message=message, repo_type="kernel", revision=branch
            )
    except Exception as error:  # its errors share no base class with those of its transport
        advice = _ADVICE.get(getattr(getattr(error, "response", None), "status_code", 0), "")
        raise UsageError(
            f"the export is written, but the upload to {repository} failed{advice}: {error}"
        ) from error
    _log.info(f"Uploaded to {url}")
