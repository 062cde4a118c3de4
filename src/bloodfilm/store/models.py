"""The models that a store's specimens were observed with."""

from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.inference.card import ModelCard
from bloodfilm.inference.model import Model, read_bundled_card
from bloodfilm.store.database import Database, from_json, to_json


class Models:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._cards: dict[str, ModelCard] = {}
        self.loaded: dict[str, Model] = {}  # by identity

    def put(self, model: Model) -> None:
        """Store a model's card, and its files unless it is bundled or the store is temporary."""
        self.loaded[model.identity] = model
        is_bundled = model.card == read_bundled_card()
        card = model.card
        directory = "" if is_bundled else model.directory or card.name
        with self._database.transaction(write=True) as db:
            if not self._database.query(
                "SELECT 1 FROM models WHERE identity = ? AND card = ?", model.identity, to_json(card)
            ):
                db.execute("REPLACE INTO models VALUES (?, ?, ?)", (model.identity, to_json(card), directory))
                self._cards.pop(model.identity, None)
            if not is_bundled and self._database.directory:
                files = [(card.sha256[name], content) for name, content in model.files.items()]
                db.executemany("INSERT OR IGNORE INTO model_files VALUES (?, ?)", files)

    def get_card(self, identity: str) -> ModelCard:
        if identity not in self._cards:
            if not (rows := self._database.query("SELECT card FROM models WHERE identity = ?", identity)):
                raise BloodfilmError(f"{self._database.name} is damaged: it lacks the card of model {identity}")
            self._cards[identity] = from_json(rows[0][0], ModelCard)
        return self._cards[identity]

    def list_cards(self) -> list[ModelCard]:
        return [self.get_card(identity) for (identity,) in self._database.query("SELECT identity FROM models")]

    def get_directory(self, identity: str) -> str:
        """Return the directory that the model was loaded from, or empty for any release's bundled model."""
        return self._database.query("SELECT folder FROM models WHERE identity = ?", identity)[0][0]

    def load(self, identity: str, provider: str = "cpu") -> Model:
        """Load a model. An empty `identity`, or an earlier release's bundled model, gives the current bundled model."""
        if identity not in self.loaded or self.loaded[identity].provider != provider:
            directory = self.get_directory(identity) if identity else ""
            self.loaded[identity] = (
                self._load_stored(identity, directory, provider) if directory else Model.load(None, provider)
            )
        return self.loaded[identity]

    def _load_stored(self, identity: str, directory: str, provider: str) -> Model:
        card = self.get_card(identity)
        sql = "SELECT content FROM model_files WHERE sha256 = ?"
        contents = {name: self._database.query(sql, digest) for name, digest in card.sha256.items()}
        if contents and all(contents.values()):
            return Model(card, {name: rows[0][0] for name, rows in contents.items()}, provider, directory)
        try:  # format 1 stored only the model's directory
            model = Model.load(directory, provider)
        except BloodfilmError as error:
            raise BloodfilmError(f"the model {card.name} is no longer in {directory}; give it with --model") from error
        if model.identity != identity:
            raise BloodfilmError(f"{directory} no longer holds the model that was used; give one with --model")
        return model
