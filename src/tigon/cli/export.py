"""`tigon export`: checks the export folder, and merges adapters into their model."""

from tigon.cli.common import ConfigFile, Overrides


def export(config: ConfigFile, overrides: Overrides = None) -> None:
    """Merge a LoRA adapter into its model.

    Example: tigon export --model_name_or_path MODEL --adapter_name_or_path ADAPTER --export_dir merged
    """
    from tigon.config.load import read_export_config
    from tigon.runtime.publishing import locked
    from tigon.train.file_conflicts import check_no_model_in
    from tigon.train.preflight import check_output_dir

    settings, no_effect = read_export_config(config, overrides or ())
    with locked(settings.export_dir, "export_dir"):
        check_output_dir(settings.export_dir, overwrite=settings.overwrite_output_dir, key="export_dir")
        check_no_model_in(settings, settings.export_dir, "export_dir")
        for key, reason in no_effect.items():
            print(f"{key} has no effect: {reason}.")

        from tigon.checkpoint.export import export as export_model

        print(*export_model(settings), sep="\n")
