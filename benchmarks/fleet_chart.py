"""The chart of where a cold run's CPU time goes."""

from collections.abc import Mapping
from pathlib import Path

_ROW, _LEFT, _LONGEST = 22, 160, 370
_ESSENTIAL, _OVERHEAD = "#2b6cb0", "#dd6b20"


def write_chart(file: Path, seconds: Mapping[str, float], essential: Mapping[str, float]) -> None:
    total, most = sum(seconds.values()), max(seconds.values())
    shown = sorted((item for item in seconds.items() if item[1] >= total / 1000), key=lambda item: -item[1])
    height = _ROW * (len(shown) + 2)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{height}" font-family="sans-serif" '
        'font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="18">CPU seconds: <tspan fill="{_ESSENTIAL}">export, inference and the builder'
        f'</tspan>, and <tspan fill="{_OVERHEAD}">our overhead</tspan></text>',
    ]
    for position, (name, spent) in enumerate(shown):
        top, width = _ROW * position + 32, _LONGEST * spent / most
        blue = _LONGEST * essential.get(name, 0) / most
        lines += [
            f'<text x="{_LEFT - 8}" y="{top + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{width:.1f}" height="16" fill="{_OVERHEAD}"/>',
            f'<rect x="{_LEFT}" y="{top}" width="{blue:.1f}" height="16" fill="{_ESSENTIAL}"/>',
            f'<text x="{_LEFT + width + 6:.1f}" y="{top + 13}">{spent:.0f} s, {spent / total:.1%}</text>',
        ]
    file.write_text("\n".join([*lines, "</svg>\n"]))
