"""The file formats, their migrations, atomic writes and run directories."""
