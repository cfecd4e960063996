import subprocess


def write_certificates(folder):
    """An authority of its own, and a key pair from it for loopback and for the cluster's name."""
    folder.mkdir(exist_ok=True)
    ca, ca_key, cert, key = (str(folder / f"{n}.pem") for n in ("ca", "ca-key", "cert", "key"))
    common = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec"]
    common += ["-pkeyopt", "ec_paramgen_curve:prime256v1"]
    for rest in (
        ["-subj", "/CN=ca", "-out", ca, "-keyout", ca_key, "-addext", "keyUsage=keyCertSign"],
        [
            *("-subj", "/CN=splitserve", "-out", cert, "-keyout", key, "-CA", ca, "-CAkey", ca_key),
            *("-addext", "subjectAltName=DNS:splitserve,IP:127.0.0.1"),
            *("-addext", "basicConstraints=CA:FALSE"),
        ],
    ):
        subprocess.run([*common, *rest], check=True, capture_output=True)
    return ca, cert, key
