"""The Outboard server: it owns one PJRT client and lends it to many sessions."""
