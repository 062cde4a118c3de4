"""The self-signed TLS certificate that `serve` uses if the lab has none."""

import hashlib
import ipaddress
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from bloodfilm.io.user_data import get_data_directory

VALIDITY = timedelta(days=820)  # Apple's devices reject a server certificate of more than 825 days
RENEWAL_MARGIN = timedelta(days=30)


def _create_pem(host_name: str) -> bytes:
    """Return a private key and its certificate. It is no authority, so trusting it trusts only `host_name`."""
    try:
        alternative_name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host_name))
    except ValueError:
        alternative_name = x509.DNSName(host_name.encode("idna").decode())
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"bloodfilm {host_name}"[:60])])
    start = datetime.now(UTC) - timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), None, None)
        .not_valid_before(start)
        .not_valid_after(start + VALIDITY)
        .add_extension(x509.SubjectAlternativeName([alternative_name]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    encoding = serialization.Encoding.PEM
    key_pem = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return certificate.public_bytes(encoding) + key_pem


def _load_certificate(path: Path) -> x509.Certificate:
    return x509.load_pem_x509_certificate(path.read_bytes())


def ensure_certificate(host_name: str) -> Path:
    """Return the PEM file of the certificate and key for `host_name`, and create it if it is absent or expiring.

    The file is outside every workspace, so that a copy or a backup of one does not reveal the key.
    """
    path = get_data_directory() / "certificates" / f"{hashlib.sha256(host_name.encode()).hexdigest()[:16]}.pem"
    if not path.exists() or _load_certificate(path).not_valid_after_utc < datetime.now(UTC) + RENEWAL_MARGIN:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".part")
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(_create_pem(host_name))
        temporary_path.replace(path)
    return path


def compute_fingerprint(path: Path) -> str:
    """Return the certificate's SHA-256 fingerprint, as browsers display it."""
    return _load_certificate(path).fingerprint(hashes.SHA256()).hex(" ").upper()
