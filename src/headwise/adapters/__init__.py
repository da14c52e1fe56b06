"""Oracles and true weights from other libraries, which are imported only here."""
