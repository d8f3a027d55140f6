"""`tigon export`."""

from tigon.cli.train import ConfigFile, Overrides


def export(config: ConfigFile, overrides: Overrides = None) -> None:
    """Merge a LoRA adapter into its model."""
    from tigon.config.load import read_export_config
    from tigon.runtime.publishing import locked
    from tigon.train.preflight import check_output_dir
    from tigon.train.run_inputs import check_models_lie_elsewhere

    settings, no_effect = read_export_config(config, overrides or ())
    with locked(settings.export_dir, "export_dir"):
        check_output_dir(settings.export_dir, overwrite=settings.overwrite_output_dir, key="export_dir")
        check_models_lie_elsewhere(settings, settings.export_dir, "export_dir")
        for key, reason in no_effect.items():
            print(f"{key} has no effect: {reason}.")

        from tigon.checkpoint.export import export as run

        print(*run(settings), sep="\n")
