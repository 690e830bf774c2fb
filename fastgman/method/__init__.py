"""The mathematics: objectives, aggregates, penalties, boosting and augmentation."""
