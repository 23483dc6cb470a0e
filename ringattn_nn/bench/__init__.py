"""The benchmark behind `ringattn-nn bench`."""
