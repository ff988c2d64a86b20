"""Writes models into a store, as Ollama lays it out."""

import json
from hashlib import sha256


def add_model(store, name, **layers):
    """`name` is `REGISTRY/NAMESPACE/NAME/TAG`. A layer is a file, a text, or what JSON holds."""
    listed = []
    for kind, content in layers.items():
        if isinstance(content, dict | list):
            content = json.dumps(content)
        data = content.encode() if isinstance(content, str) else content.read_bytes()
        (blob := store / "blobs" / f"sha256-{sha256(data).hexdigest()}").parent.mkdir(exist_ok=True)
        blob.write_bytes(data)
        media_type, digest = f"application/vnd.ollama.image.{kind}", blob.name.replace("-", ":")
        listed.append({"mediaType": media_type, "digest": digest, "size": len(data)})
    (manifest := store / "manifests" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest
