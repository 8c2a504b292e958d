"""Certificates for servers on loopback."""

import os
import shutil
import subprocess
import sys

OPENSSL = shutil.which("openssl", path=f"{sys.prefix}/bin:{os.defpath}")


def certify(folder, name, authority=None):
    """Writes NAME.crt and NAME.key. With no authority it is one itself."""
    command = [OPENSSL, "req", "-x509", "-nodes", "-days=2", f"-subj=/CN={name}", "-newkey=ec"]
    command += ["-pkeyopt=ec_paramgen_curve:P-256", f"-keyout={name}.key", f"-out={name}.crt"]
    if authority:
        command += [f"-CA={authority}.crt", f"-CAkey={authority}.key"]
        command += ["-addext=subjectAltName=IP:127.0.0.1,DNS:quantd.test"]
        command += ["-addext=basicConstraints=CA:FALSE"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
