"""One executor per target, behind one interface."""
