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
    path = Path(bundle).expanduser()
    name = hub_id(bundle) if isinstance(bundle, str) else None
    if name is None:
        return path
    path = Path(name)
    import huggingface_hub as hub

    repo, inner = "/".join(path.parts[:2]), "/".join(path.parts[2:])
    devices = [device_named(provider or "cpu").name] + [device.name for device in DEVICES]
    folders = [inner] if inner else [*devices, ""]
    with logged("fetch"), cache.entry("hub", key_of(repo)) as home:
        try:
            info = hub.HfApi().model_info(repo, timeout=10)
        except Exception as error:  # Each HTTP library has its own errors for a network that is down.
            kept = [home / own for own in folders if _is_bundle(home / own)]
            if kept and not isinstance(error, hub.errors.RepositoryNotFoundError):
                return kept[0]
            raise explain(repo, error) from error
        names = {file.rfilename for file in info.siblings or ()}
        marks = (genai_config.FILE, plain.FILE)
        folder = next((own for own in folders if {Path(own, mark).as_posix() for mark in marks} & names), None)
        if folder is None:
            others = sorted(f"{repo}/{Path(name).parent.as_posix()}" for name in names if Path(name).name in marks)
            raise UsageError(f"{bundle} holds no bundle.{' There are: ' * bool(others)}{', '.join(others)}")
        say(f"Fetching {repo}/{folder}")
        hub.snapshot_download(repo, revision=info.sha, allow_patterns=f"{folder}/*".lstrip("/"), local_dir=home)
        for stale in [
            own for own in (home / folder).glob("*") if own.is_file() and own.relative_to(home).as_posix() not in names
        ]:
            stale.unlink()
    return home / folder
