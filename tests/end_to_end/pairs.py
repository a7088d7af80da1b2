"""Runs one job through modelstage and from a local copy, and compares the two."""


def pair(name, places, **job):
    return {
        f"{name} {way}": {"model": place, **job} for way, place in zip(("ours", "local"), places, strict=True)
    }


def agreed(results, name):
    ours, local = results[f"{name} ours"], results[f"{name} local"]
    assert "value" in local, local
    assert ours == local
    return ours["value"]
