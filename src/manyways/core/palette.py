"""The colors that identify members, shared by report pages and by images that environments render."""

# Each is visible on a white and on a dark background, and dark text is legible on it.
SERIES_COLORS = ("#4c9aff", "#ff8c1a", "#2fbf71", "#f15bb5", "#a98bff", "#19c3d6", "#e0b400", "#ff6b5e")


def get_series_color(index: int) -> str:
    return SERIES_COLORS[index % len(SERIES_COLORS)]
