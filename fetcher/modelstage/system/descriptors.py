"""Moved."""

from modelstage.system.resources import file_limit as file_limit
from modelstage.system.resources import free_descriptors as free_descriptors
from modelstage.system.resources import is_out_of_descriptors as is_out_of_descriptors
