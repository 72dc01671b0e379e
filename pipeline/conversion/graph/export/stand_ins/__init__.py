"""The same maths in other operators, for the stock layers that the exporter refuses or gets wrong."""
