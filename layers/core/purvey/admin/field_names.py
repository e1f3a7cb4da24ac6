"""Chinese labels for a supplier's fields that have no title or description, from their English names."""

# Phrases whose words alone would give a wrong or clumsy label.
_PHRASES = {
    "first name": "名", "last name": "姓", "full name": "姓名", "user name": "用户名",
    "phone number": "电话号码", "email address": "邮箱", "order number": "订单号",
    "tracking number": "快递单号", "zip code": "邮编", "postal code": "邮编", "word count": "字数",
    "page count": "页数", "due date": "截止日期", "eta days": "交付天数", "shipping address": "收货地址",
    "created at": "创建时间", "updated at": "更新时间",
}  # fmt: skip
# Only words with one usual meaning in a form: "state", "code" and "number" have several.
_WORDS = {
    "account": "账号", "address": "地址", "age": "年龄", "answer": "回答",
    "approved": "通过", "article": "文章", "attachment": "附件", "attachments": "附件", "audio": "音频",
    "author": "作者", "body": "正文", "brand": "品牌", "budget": "预算", "carrier": "快递公司",
    "category": "类别", "cents": "金额", "city": "城市", "color": "颜色", "comment": "意见",
    "company": "公司", "contact": "联系人", "content": "内容", "copies": "份数", "cost": "费用",
    "count": "数量", "country": "国家", "cover": "封面", "customer": "客户", "date": "日期", "days": "天数",
    "deadline": "期限", "delivery": "交付", "description": "描述", "details": "详情", "document": "文档",
    "download": "下载", "duration": "时长", "email": "邮箱", "end": "结束", "fee": "费用", "file": "文件",
    "files": "文件", "format": "格式", "height": "高度", "id": "编号", "image": "图片", "images": "图片",
    "invoice": "发票", "is": "是否", "keywords": "关键词", "language": "语言", "length": "长度",
    "link": "链接", "message": "留言", "mobile": "手机", "name": "名称", "note": "备注", "notes": "备注",
    "order": "订单", "phone": "电话", "photo": "照片", "photos": "照片", "preview": "预览", "price": "价格",
    "product": "产品", "prompt": "提示词", "province": "省份", "quantity": "数量", "question": "问题",
    "reason": "原因", "recipient": "收件人", "remark": "备注", "report": "报告", "requirements": "要求",
    "result": "结果", "service": "服务", "start": "开始", "status": "状态", "street": "街道", "style": "风格",
    "summary": "摘要", "tags": "标签", "text": "文本", "time": "时间", "title": "标题", "topic": "主题",
    "total": "合计", "type": "类型", "urgent": "加急", "url": "链接", "urls": "链接", "user": "用户",
    "vendor": "服务商", "video": "视频", "website": "网站", "weight": "重量", "width": "宽度",
}  # fmt: skip


def translate_field_name(label: str) -> str:
    """Translate a title that pydantic generated, such as "Article Url". An unknown one is unchanged."""
    phrase = label.lower()
    if phrase in _PHRASES:
        return _PHRASES[phrase]
    words = phrase.split()
    return "".join(map(_WORDS.__getitem__, words)) if _WORDS.keys() >= set(words) else label
