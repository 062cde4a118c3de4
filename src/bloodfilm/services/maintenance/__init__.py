"""Operations on a whole workspace: backup, restore, and erasing a patient."""
