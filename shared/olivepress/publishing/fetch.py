"""A bundle by its folder or by its Hub id."""

from pathlib import Path

from olivepress.basics import cache
from olivepress.basics.devices import DEVICES, device_named
from olivepress.basics.errors import UsageError
from olivepress.basics.files import key_of
from olivepress.basics.progress import logged, say
from olivepress.basics.source import explain, hub_id
from olivepress.bundle import genai_config, plain


def _is_bundle(folder: Path) -> bool:
    return plain.is_plain(folder) or (folder / genai_config.FILE).is_file()


def local_bundle(bundle: str | Path, provider: str | None = None) -> Path:
    """`owner/name` takes the folder of the provider's device, or the first there is. `owner/name/folder` names one."""
    name = hub_id(bundle) if isinstance(bundle, str) else None
    if name is None:
        return Path(bundle).expanduser()
    import huggingface_hub as hub
    from huggingface_hub import errors

    parts = Path(name).parts
    repo = "/".join(parts[:2])
    inner = "/".join(parts[2:])
    devices = [device_named(provider or "cpu").name] + [device.name for device in DEVICES]
    candidates = [inner] if inner else [*devices, ""]
    with logged("fetch"), cache.entry("hub", key_of(repo)) as home:
        try:
            info = hub.HfApi().model_info(repo, timeout=10)
        except Exception as error:  # Each HTTP library has its own errors for a network that is down.
            kept = [home / folder for folder in candidates if _is_bundle(home / folder)]
            if kept and not isinstance(error, errors.RepositoryNotFoundError):
                return kept[0]
            raise explain(repo, error) from error
        names = {file.rfilename for file in info.siblings or ()}
        marks = (genai_config.FILE, plain.FILE)
        bundles = {name.rpartition("/")[0] for name in names if Path(name).name in marks}
        folder = next((candidate for candidate in candidates if candidate in bundles), None)
        if folder is None:
            others = ", ".join(Path(repo, other).as_posix() for other in sorted(bundles))
            raise UsageError(f"{bundle} holds no bundle." + (f" There are: {others}" if others else ""))
        say(f"Fetching {repo}/{folder}")
        hub.snapshot_download(repo, revision=info.sha, allow_patterns=f"{folder}/*".lstrip("/"), local_dir=home)
        for path in list((home / folder).glob("*")):
            if path.is_file() and path.relative_to(home).as_posix() not in names:
                path.unlink()
    return home / folder
