"""Colours and fonts."""

from typing import NamedTuple

from PySide6.QtGui import QColor, QFont, QFontDatabase, QPalette

from decodescope.session.stages import STEP_PARTS


class Theme(NamedTuple):
    window: str
    surface: str
    border: str
    text: str
    muted: str
    accent: str
    warning: str
    error: str


LIGHT = Theme(
    "#f1f3f5", "#ffffff", "#d5d9de", "#1b2027", "#5d6673", "#0b66c3", "#9a6200", "#c22f2f"
)
DARK = Theme("#15181d", "#1e2229", "#353b45", "#e3e6eb", "#99a2af", "#5aa7f5", "#e5ac42", "#f37b73")

STAGE_COLOURS = {name: stage.colour for name, stage in STEP_PARTS.items()}
ENGINE_COLOURS = {
    "llguidance": "#009e73",
    "xgrammar": "#3d8fcb",
    "outlines": "#e69f00",
    "llama.cpp": "#cc79a7",
}
ACCEPTED_COLOUR = "#009e73"
SIDE_COLOURS = ("#8b929c", "#3d8fcb", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56c8e9")
HIDDEN_COLOUR = "#e8b896"
GRAMMAR_COLOUR = STAGE_COLOURS["grammar_mask"]


def tint(colour: str, opacity: float) -> QColor:
    tinted = QColor(colour)
    tinted.setAlphaF(opacity)
    return tinted


def fixed_font(pixels: int = 12) -> QFont:
    font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
    font.setPixelSize(pixels)
    return font


def small_font() -> QFont:
    font = QFont()
    font.setPixelSize(11)
    return font


def palette(theme: Theme) -> QPalette:
    role = QPalette.ColorRole
    colours = QPalette(QColor(theme.window))
    for colour, roles in (
        (theme.surface, [role.Base, role.Button, role.ToolTipBase, role.HighlightedText]),
        (theme.text, [role.WindowText, role.Text, role.ButtonText, role.ToolTipText]),
        (theme.accent, [role.Highlight, role.Accent]),
        (theme.muted, [role.PlaceholderText]),
    ):
        for each in roles:
            colours.setColor(each, QColor(colour))
    for each in (role.WindowText, role.Text, role.ButtonText):
        colours.setColor(QPalette.ColorGroup.Disabled, each, tint(theme.muted, 0.55))
    return colours


def style_sheet(theme: Theme) -> str:
    """Widgets pick a look by their object name."""
    return f"""
    QLabel, QCheckBox, QToolButton, QPushButton, QTabBar, QComboBox, QLineEdit, QAbstractSpinBox,
    QAbstractItemView, QHeaderView, QPlainTextEdit {{ font-size: 12px; }}
    #card {{ background: {theme.surface}; border: 1px solid {theme.border}; border-radius: 5px; }}
    #title {{ font-weight: 600; }}
    #muted {{ color: {theme.muted}; font-size: 11px; }}
    #figure {{ font-size: 17px; font-weight: 600; }}
    #headline {{ font-size: 20px; font-weight: 600; }}
    #note, #error {{ background: {theme.surface}; border-radius: 3px; padding: 5px 8px; }}
    #finding {{
        border: 1px solid {theme.border}; border-left: 3px solid {theme.warning};
        border-radius: 3px;
    }}
    #cost {{ color: {theme.warning}; font-weight: 600; }}
    #action {{
        border: 1px solid {theme.accent}; border-radius: 3px; padding: 1px 5px;
        background: transparent; color: {theme.accent}; font-size: 11px;
    }}
    #lead {{ font-size: 14px; font-weight: 600; }}
    #note {{ border-left: 3px solid {theme.warning}; }}
    #error {{ border-left: 3px solid {theme.error}; color: {theme.error}; }}
    QToolBar {{ border: 0; border-bottom: 1px solid {theme.border}; padding: 4px; spacing: 3px; }}
    #run {{
        background: {theme.accent}; color: {theme.surface};
        font-weight: 600; border: 0; border-radius: 4px; padding: 4px 8px;
    }}
    #run:disabled {{ background: {theme.border}; color: {theme.muted}; }}
    #choice {{ border: 0; background: transparent; color: {theme.accent}; font-size: 11px; }}
    #section {{ border: 0; background: transparent; font-weight: 600; padding: 1px 0; }}
    #choice::menu-indicator {{ width: 0; }}
    QTabWidget::pane {{ border: 0; }}
    QTabBar::tab {{ padding: 5px 10px; color: {theme.muted}; border: 0; }}
    QTabBar::tab:selected {{ color: {theme.text}; border-bottom: 2px solid {theme.accent}; }}
    QHeaderView::section {{
        background: {theme.surface}; color: {theme.muted}; padding: 2px 3px 2px 3px;
        border: 0; border-bottom: 1px solid {theme.border};
    }}
    QToolTip {{
        background: {theme.surface}; color: {theme.text}; border: 1px solid {theme.muted};
        font-size: 12px; padding: 3px;
    }}
    QSplitter::handle {{ background: transparent; }}
    QStatusBar::item {{ border: 0; }}
    QCheckBox::indicator:unchecked {{
        border: 1px solid {theme.muted}; border-radius: 2px; background: {theme.surface};
    }}
    """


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
    #asked {{
        background: {theme.surface}; border: 1px solid {theme.border}; border-radius: 5px;
        padding: 13px 16px; font-size: 14px; text-align: left;
    }}
    #asked:hover, #asked:focus {{ border-color: {theme.accent}; }}
    #asked:checked {{ border-color: {theme.accent}; color: {theme.accent}; }}
    #segment {{ background: {theme.surface}; border: 1px solid {theme.border}; padding: 4px; }}
    #segment:checked {{ border-color: {theme.accent}; color: {theme.accent}; font-weight: 600; }}
    QProgressBar {{ background: {theme.border}; border: 0; border-radius: 3px; }}
    QProgressBar::chunk {{ background: {theme.accent}; border-radius: 3px; }}
    """
