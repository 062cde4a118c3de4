"""HL7 and FHIR messages."""
