"""Messages of file formats that Outboard reads. They are no part of its protocol."""
