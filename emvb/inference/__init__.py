"""EM and VB for any `protocols.Joint`: one loop, climbing one function."""
