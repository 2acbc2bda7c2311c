"""The services' configuration files, apart from where they listen and whom they call."""

import json
from collections.abc import Mapping
from pathlib import Path

import s3

from .certificates import MEMBER_NAME, name_of
from .ports import HOST
from .site import Site

Settings = dict[str, object]

# For each service, the role of each party that may call it.
CALLERS = {
    "builder": {"gateway": "service", "host": "service"},
    "gateway": {"admin": "admin"},
    "host": {"gateway": "admin"},
}


def builder(site: Site) -> Settings:
    return common(site, "builder") | {
        "registries": {f"{HOST}:{site.images.port}": {"trusted": True}},
    }


def gateway(site: Site) -> Settings:
    return common(site, "gateway") | {"client": client(site, "gateway"), "health_interval": "1s"}


def host(site: Site, name: str) -> Settings:
    return common(site, "host") | {
        "name": name,
        "home": site.folder / name,
        "kernel": site.kernel,
        "builder_client": client(site, "host"),
        "allow_emulation": True,
        "boot_timeout": "4m",
        "defaults": {"memory": "128MiB"},
        # The hosts share one machine, which may have no cgroup v2.
        "concurrent_boots": 2,
        "jail": {"cgroups": False},
    }


def common(site: Site, party: str) -> Settings:
    identities = [
        {"name": caller, "role": role, "certificate_name": name_of(caller)}
        for caller, role in CALLERS[party].items()
    ]
    return {
        "store": f"s3://{s3.BUCKET}/fleet",
        "identities_file": write(site.etc / f"{party}-identities.toml", {"identity": identities}),
        "tls": key_pair(site, party) | {"client_ca_file": site.etc / "ca.pem"},
    }


def client(site: Site, party: str) -> Settings:
    return key_pair(site, party) | {"ca_file": site.etc / "ca.pem", "server_name": MEMBER_NAME}


def key_pair(site: Site, party: str) -> Settings:
    return {"cert_file": site.etc / f"{party}.pem", "key_file": site.etc / f"{party}.key"}


def write(path: Path, settings: Mapping[str, object]) -> Path:
    path.write_text("".join(f"{key} = {toml(value)}\n" for key, value in settings.items()))
    return path


def toml(value: object) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml(key)} = {toml(it)}" for key, it in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value, default=str, ensure_ascii=False)
