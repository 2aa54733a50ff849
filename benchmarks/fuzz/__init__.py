"""`make fuzz`: damaged input to each parser of ours must give the right data or a clear error, quickly."""
