"""From files to documents (`corpus`), to tokens (`tokens`), to packed rows on disk (`rows`)."""
