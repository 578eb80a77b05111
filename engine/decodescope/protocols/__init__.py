"""How each API spells a request and a reply, whichever server speaks it."""
