"""Makes the certificate by which a job's ranks and its coordinator know each other."""

import datetime
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from jax_ep._core.jax_compat import TAKES_CERTIFICATES
from jax_ep._job import addresses

# Only `openssl ca` can date a certificate back, for hosts whose clocks lag, in every version.
_CONFIG = """
[req]
distinguished_name = anyone
[anyone]
[ca]
default_ca = job
[job]
database = index
new_certs_dir = .
rand_serial = yes
serial = serial
default_md = sha256
policy = names
x509_extensions = uses
[names]
commonName = supplied
[uses]
basicConstraints = critical, CA:TRUE
keyUsage = critical, digitalSignature, keyCertSign
extendedKeyUsage = serverAuth, clientAuth
subjectAltName = IP:127.0.0.1, {name}
"""
_REQUEST = "req -new -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=jax-ep"
_REQUEST += " -keyout key -out request"
_SIGN = "ca -selfsign -batch -notext -days 3650 -keyfile key -in request -out certificate"


def is_wanted(variables: Mapping[str, str]) -> bool:
    """Unless the user has set up JAX's own."""
    return TAKES_CERTIFICATES and not any(name.startswith("JAX_MTLS_") for name in variables)


def make(host: str) -> dict[str, str]:
    """The text of the file that each of JAX's variables is to name. It is its own authority."""
    name = f"IP:{host.partition('%')[0]}" if addresses.is_numeric(host) else f"DNS:{host}"
    start = datetime.datetime.now(datetime.UTC) - datetime.timedelta(days=2)
    with tempfile.TemporaryDirectory(prefix="jax-ep-") as folder:  # For its owner alone.
        Path(folder, "config").write_text(_CONFIG.format(name=name))
        Path(folder, "index").touch()
        _openssl(folder, *_REQUEST.split())
        _openssl(folder, *_SIGN.split(), "-startdate", f"{start:%y%m%d%H%M%S}Z")
        certificate, key = (Path(folder, each).read_text() for each in ("certificate", "key"))
    return {
        "JAX_MTLS_CERT_FILE": certificate,
        "JAX_MTLS_KEY_FILE": key,
        "JAX_MTLS_CA_FILE": certificate,
    }


def _openssl(folder: str, *arguments: str) -> None:
    done = subprocess.run(
        ["openssl", *arguments, "-config", "config"],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        umask=0o077,
    )
    if done.returncode:
        raise RuntimeError(
            f"`openssl {arguments[0]}` could not make the job's certificate: {done.stderr.strip()}"
            "\nPut OpenSSL 1.1.1 or later first on PATH, or name files of your own in "
            "JAX_MTLS_CERT_FILE, JAX_MTLS_KEY_FILE and JAX_MTLS_CA_FILE."
        )
