"""The `verl.plugins` entry point, which verl only imports. It does so in every process, Ray's workers too."""

from tigon.hosts.verl.hook import hook_into_verl

hook_into_verl()
