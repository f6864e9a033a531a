"""Grammars that constrain a reply, through llguidance. Routers check them and workers follow them."""
