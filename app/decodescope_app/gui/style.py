"""The looks of the window's frame: the start view, the side bar and the messages."""

from decodescope_app.gui.widgets.theme import Theme


def frame_style(theme: Theme) -> str:
    return f"""
    #stage, #progress {{
        background: {theme.surface}; border: 1px solid {theme.border}; border-radius: 5px;
    }}
    #progress {{ border-left: 3px solid {theme.accent}; }}
    #stage QLineEdit {{
        background: {theme.surface}; border: 1px solid {theme.muted}; border-radius: 3px;
        padding: 3px;
    }}
    #stage QLineEdit:focus {{ border-color: {theme.accent}; }}
    #question {{ font-size: 26px; font-weight: 600; }}
    #tagline {{ color: {theme.muted}; font-size: 13px; }}
    #failure {{ color: {theme.error}; }}
    #count {{ color: {theme.accent}; font-size: 11px; }}
    #rule {{ border: 0; border-top: 1px solid {theme.border}; margin-top: 3px; }}
    #section {{ font-weight: 400; padding: 0; }}
    #primary, #secondary {{
        border: 1px solid {theme.accent}; border-radius: 4px; padding: 6px 12px; font-weight: 600;
    }}
    #primary {{ background: {theme.accent}; color: {theme.surface}; }}
    #primary:disabled {{
        background: {theme.window}; color: {theme.muted}; border-color: {theme.muted};
    }}
    #secondary {{ background: {theme.surface}; color: {theme.accent}; }}
    #secondary:hover, #secondary:focus {{ background: {theme.window}; }}
    #segment {{ background: {theme.surface}; border: 1px solid {theme.border}; padding: 4px; }}
    #segment:checked {{ border-color: {theme.accent}; color: {theme.accent}; font-weight: 600; }}
    QProgressBar {{ background: {theme.border}; border: 0; border-radius: 3px; }}
    QProgressBar::chunk {{ background: {theme.accent}; border-radius: 3px; }}
    """
