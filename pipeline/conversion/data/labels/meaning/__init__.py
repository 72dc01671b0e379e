"""From labels as people write them to the forms that the metrics take."""
