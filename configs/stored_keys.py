"""Keys of the settings that are stored with prepared data and with a drafter, where they differ from a recipe's."""

# The public name of the model that wrote the replies. It is stored only if that model is not the target.
AUTHOR_NAME_KEY = "data.author"
# What tells that model from others of its name. Without `AUTHOR_NAME_KEY`, any value here stands for the target.
AUTHOR_ID_KEY = "data.server.model"
