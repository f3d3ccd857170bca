"""Makes TFDS datasets in a folder of the test's own, with no TensorFlow and no download."""

import pytest


@pytest.fixture
def make_tfds(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))

    def make(full_name, features, **splits):
        dataset, _, config = full_name.partition("/")
        with tfds.core.registered.skip_registration():

            class Builder(tfds.core.GeneratorBasedBuilder):
                name, VERSION = dataset, tfds.core.Version("1.0.0")
                BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=config)] if config else []

                def _info(self):
                    return tfds.core.DatasetInfo(builder=self, features=features)

                def _split_generators(self, manager):
                    return {split: self._generate_examples(rows) for split, rows in splits.items()}

                def _generate_examples(self, rows):
                    return enumerate(rows)

        builder = Builder(data_dir=tmp_path / "tfds", file_format="array_record")
        offline = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=offline)
        return f"tfds:{full_name}"

    return make
