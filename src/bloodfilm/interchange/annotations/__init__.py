"""Research formats: COCO, YOLO, GeoJSON, masks, crops and features."""
