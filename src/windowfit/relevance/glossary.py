"""English equivalents of the most common subjects of tools, for Chinese, Japanese, Korean and Hindi questions.

Tools are mostly described in English, whatever the language of their users.
"""

_GLOSSARY = """
    weather: 天气 天氣 天気 날씨 मौसम; temperature: 温度 气温 気温 기온 온도 तापमान;
    forecast: 预报 予報 예보 पूर्वानुमान; search: 搜索 搜尋 查找 検索 검색 찾아 खोज ढूंढ;
    news: 新闻 新聞 ニュース 뉴스 समाचार खबर; time: 时间 几点 時間 何時 시간 समय; date: 日期 日付 날짜 तारीख;
    calendar: 日历 日程 カレンダー 予定 일정 कैलेंडर; meeting: 会议 会議 회의 बैठक मीटिंग;
    reminder: 提醒 リマインダー 알림 रिमाइंडर; alarm: 闹钟 アラーム 알람 अलार्म; email: 邮件 メール 메일 ईमेल;
    message: 消息 短信 メッセージ 메시지 संदेश; send: 发送 送信 送って 보내 भेज; translate: 翻译 翻訳 번역 अनुवाद;
    calculate: 计算 計算 계산 गणना; convert: 转换 换算 変換 변환; currency: 汇率 货币 為替 通貨 환율 मुद्रा;
    price: 价格 多少钱 価格 値段 가격 कीमत; stock: 股票 股价 株価 주식 주가 शेयर; payment: 支付 付款 支払 결제 भुगतान;
    refund: 退款 返金 환불 रिफंड; transfer: 转账 送金 振込 송금; balance: 余额 残高 잔액 बैलेंस;
    order: 订单 注文 주문 ऑर्डर; account: 账户 账号 口座 アカウント 계정 계좌 खाता; product: 商品 产品 製品 상품 उत्पाद;
    buy: 购买 購入 구매 खरीद; book reserve: 预订 预约 予約 예약 बुक; cancel: 取消 キャンセル 취소 रद्द;
    flight: 航班 机票 フライト 航空券 항공 उड़ान फ्लाइट; hotel: 酒店 ホテル 호텔 होटल;
    train: 火车 高铁 電車 列車 기차 ट्रेन; ticket: 门票 工单 チケット 티켓 टिकट;
    restaurant: 餐厅 レストラン 식당 रेस्तरां; taxi ride: 打车 出租车 タクシー 택시 टैक्सी;
    route: 路线 経路 경로 रास्ता; distance: 距离 距離 거리 दूरी; address: 地址 住所 주소;
    music song: 音乐 歌曲 音楽 음악 노래 संगीत गाना; play: 播放 再生 재생; movie: 电影 映画 영화 फिल्म;
    image: 图片 照片 画像 写真 이미지 사진 तस्वीर; video: 视频 動画 영상 वीडियो; recipe: 食谱 菜谱 レシピ 레시피 रेसिपी;
    file: 文件 ファイル 파일 फ़ाइल फाइल; document: 文档 文書 문서 दस्तावेज;
    database: 数据库 データベース 데이터베이스 डेटाबेस; user: 用户 ユーザー 사용자 उपयोगकर्ता;
    password: 密码 パスワード 비밀번호 पासवर्ड; task: 任务 タスク 작업; project: 项目 プロジェクト 프로젝트 परियोजना;
    status: 状态 状態 상태 स्थिति; list: 列出 一覧 목록 सूची; create: 创建 新建 作成 생성; delete: 删除 削除 삭제 हटा;
    update: 更新 修改 変更 수정 अपडेट; run: 运行 执行 実行 실행
"""
_TRANSLATIONS = {
    word: english.strip()
    for english, words in (entry.split(":") for entry in _GLOSSARY.split(";"))
    for word in words.split()
}


def find_translations(text: str) -> list[str]:
    """Return the English equivalent of each glossary word that occurs in `text`."""
    return [english for word, english in _TRANSLATIONS.items() if word in text]
